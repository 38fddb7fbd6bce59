/* Refreshes a span table's pointers from this step's arrays or tensors, in nanoseconds each.
 *
 * It holds no policy. Python validates a call once and shows the arrays to `remember`. After that,
 * `rebind` accepts only arrays of the same dtype and geometry that overlap nothing written. For
 * anything else it returns False, and Python validates afresh. It keeps no array alive. */
#include "../fastopt.h"

#ifdef Py_LIMITED_API /* so that a build of all of csrc needs no Python */
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <stdbool.h>
#include <stdlib.h>

#include "tensors.h"

enum { WRITTEN = 1, OPTIONAL = 2, ANY_LENGTH = 4 }; /* mirrored in backends/table.py */

typedef struct {
    uintptr_t start, end;
} extent;

typedef struct {
    extent bytes;    /* empty while the array is None */
    uintptr_t *slot; /* its pointer in the table, or NULL */
    PyObject *dtype;
    const npy_intp *shape, *strides;
    int ndim, flags;
    bool moved;
    PyTypeObject *type; /* of the arrays that it accepts */
    int device;
} entry;

typedef struct {
    Py_ssize_t count, written_count;
    bool sorted; /* `written` is up to date and has no overlap */
    entry *entries;
    extent *written;
    npy_intp *geometry;
} binding;

static void release(PyObject *capsule) {
    binding *b = PyCapsule_GetPointer(capsule, NULL);
    for (Py_ssize_t i = 0; i < b->count; i++) Py_DECREF(b->entries[i].dtype);
    free(b->entries), free(b->written), free(b->geometry), free(b);
}

static extent extent_of(PyArrayObject *array) {
    uintptr_t start = (uintptr_t)PyArray_DATA(array), bytes = (uintptr_t)PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        bytes *= (uintptr_t)PyArray_DIM(array, axis);
    return (extent){start, start + bytes};
}

/* remember([(dense array, slot address, flags, present), ...]) -> binding
 * An array that is not present only shows what a later one must look like.
 *
 * remember(operands, device, type) is for a CUDA device. Arrays of `type` stand for its memory, and
 * are never read. That type must outlive the binding. */
static PyObject *remember(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *operands;
    int device = ON_HOST;
    PyTypeObject *type = &PyArray_Type;
    if (!PyArg_ParseTuple(args, "O|iO!", &operands, &device, &PyType_Type, &type)) return NULL;
    meet_torch();
    Py_ssize_t count = PyList_Size(operands);
    if (count < 0) return NULL;
    binding *b = calloc(1, sizeof *b);
    if (!b) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(b, NULL, release);
    if (!capsule) return free(b), NULL;

    PyArrayObject *array;
    unsigned long long slot;
    int flags, present;
    size_t axes = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(operands, i), "O!Kip", &PyArray_Type, &array, &slot,
                              &flags, &present))
            goto fail;
        axes += (size_t)PyArray_NDIM(array);
    }
    b->entries = calloc((size_t)count + 1, sizeof *b->entries);
    b->written = calloc((size_t)count + 1, sizeof *b->written);
    npy_intp *next = b->geometry = calloc(2 * axes + 1, sizeof *next);
    if (!b->entries || !b->written || !next) {
        PyErr_NoMemory();
        goto fail;
    }
    for (; b->count < count; b->count++) {
        PyArg_ParseTuple(PyList_GetItem(operands, b->count), "OKip", &array, &slot, &flags,
                         &present);
        int ndim = PyArray_NDIM(array);
        for (int axis = 0; axis < ndim; axis++) {
            next[axis] = PyArray_DIM(array, axis);
            next[ndim + axis] = PyArray_STRIDE(array, axis);
        }
        b->entries[b->count] = (entry){present ? extent_of(array) : (extent){0, 0},
                                       (uintptr_t *)(uintptr_t)slot,
                                       Py_NewRef((PyObject *)PyArray_DESCR(array)),
                                       next,
                                       next + ndim,
                                       ndim,
                                       flags,
                                       false,
                                       type,
                                       device};
        next += 2 * ndim;
    }
    return capsule;
fail:
    Py_DECREF(capsule);
    return NULL;
}

static bool matches(const entry *e, PyObject *object) {
    if (!Py_IS_TYPE(object, e->type)) return false;
    PyArrayObject *array = (PyArrayObject *)object;
    int needed = NPY_ARRAY_ALIGNED | (e->flags & WRITTEN ? NPY_ARRAY_WRITEABLE : 0);
    if (PyArray_NDIM(array) != e->ndim || !PyArray_CHKFLAGS(array, needed)) return false;
    PyArray_Descr *dtype = (PyArray_Descr *)e->dtype;
    if (PyArray_DESCR(array) != dtype && !PyArray_EquivTypes(PyArray_DESCR(array), dtype))
        return false;
    if (e->flags & ANY_LENGTH && !PyArray_IS_C_CONTIGUOUS(array)) return false;
    for (int axis = e->flags & ANY_LENGTH ? 1 : 0; axis < e->ndim; axis++) {
        npy_intp length = PyArray_DIM(array, axis);
        if (length != e->shape[axis]) return false;
        if (length > 1 && !(e->flags & ANY_LENGTH) &&
            PyArray_STRIDE(array, axis) != e->strides[axis])
            return false;
    }
    return true;
}

static int dlpack_code(const PyArray_Descr *dtype) {
    switch (dtype->kind) {
    case 'i':
        return DLPACK_INT;
    case 'u':
        return DLPACK_UINT;
    case 'f':
        return DLPACK_FLOAT;
    default:
        return DLPACK_BFLOAT; /* the one other type that Python lets through */
    }
}

static bool locate_tensor(const entry *e, PyObject *object, extent *bytes) {
    dlpack_tensor t;
    int64_t size;
    if (e->flags & ANY_LENGTH || !describe_tensor(object, e->device, &t, &size)) return false;
    PyArray_Descr *dtype = (PyArray_Descr *)e->dtype;
    npy_intp itemsize = PyDataType_ELSIZE(dtype);
    if (t.ndim != e->ndim || t.code != dlpack_code(dtype) || t.bits != 8 * itemsize) return false;
    for (int axis = 0; axis < e->ndim; axis++) {
        if (t.shape[axis] != e->shape[axis]) return false;
        if (size && t.shape[axis] > 1 && t.strides[axis] * itemsize != e->strides[axis])
            return false;
    }
    /* An empty tensor has no address, but a null gradient would not advance its clock. */
    uintptr_t start = size ? (uintptr_t)t.data + t.byte_offset : (uintptr_t)e;
    *bytes = (extent){start, start + (uintptr_t)(size * itemsize)};
    return (start & (uintptr_t)(itemsize - 1)) == 0;
}

/* Whether `object` is like the array that `e` remembers. If so, `bytes` says where it lies. */
static bool locate(const entry *e, PyObject *object, extent *bytes) {
    if (!matches(e, object)) return locate_tensor(e, object, bytes);
    *bytes = extent_of((PyArrayObject *)object);
    return true;
}

static int by_start(const void *a, const void *b) {
    uintptr_t x = ((const extent *)a)->start, y = ((const extent *)b)->start;
    return (x > y) - (x < y);
}

static bool sort_written(binding *b) {
    b->written_count = 0;
    for (entry *e = b->entries; e < b->entries + b->count; e++) {
        if (e->flags & WRITTEN && e->bytes.start != e->bytes.end)
            b->written[b->written_count++] = e->bytes;
        e->moved = true;
    }
    qsort(b->written, (size_t)b->written_count, sizeof *b->written, by_start);
    for (Py_ssize_t i = 1; i < b->written_count; i++)
        if (b->written[i].start < b->written[i - 1].end) return false;
    return true;
}

static bool touches_written(const binding *b, extent bytes) {
    Py_ssize_t low = 0, high = b->written_count;
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        if (b->written[middle].end <= bytes.start)
            low = middle + 1;
        else
            high = middle;
    }
    return low < b->written_count && b->written[low].start < bytes.end && bytes.start != bytes.end;
}

static bool take_arrays(binding *b, PyObject *const *lists, Py_ssize_t list_count) {
    entry *e = b->entries;
    bool any_moved = false;
    for (Py_ssize_t list = 0; list < list_count; list++) {
        if (!PyList_Check(lists[list])) return false;
        Py_ssize_t length = PyList_Size(lists[list]);
        if (length > b->entries + b->count - e) return false;
        for (Py_ssize_t i = 0; i < length; i++, e++) {
            PyObject *object = PyList_GetItem(lists[list], i);
            bool absent = object == Py_None && e->flags & OPTIONAL;
            extent bytes = {0, 0};
            if (!absent && !locate(e, object, &bytes)) return false;
            if (bytes.start == e->bytes.start && bytes.end == e->bytes.end) continue;
            e->bytes = bytes;
            if (e->slot) *e->slot = bytes.start;
            any_moved = e->moved = true;
            if (e->flags & WRITTEN) b->sorted = false;
        }
    }
    if (b->sorted && !any_moved) return true;
    if (!b->sorted && !sort_written(b)) return false;
    for (e = b->entries; e < b->entries + b->count; e++) {
        if (e->moved && !(e->flags & WRITTEN) && touches_written(b, e->bytes)) return false;
        e->moved = false;
    }
    return true;
}

/* rebind(binding, *lists) -> bool. The lists stand for the first entries; the rest have not moved.
 */
static PyObject *rebind(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    binding *b = PyCapsule_GetPointer(count > 0 ? args[0] : Py_None, NULL);
    if (!b) return NULL;
    b->sorted = take_arrays(b, args + 1, count - 1);
    return PyBool_FromLong(b->sorted);
}

static PyMethodDef methods[] = {
    {"remember", remember, METH_VARARGS, NULL},
    {"rebind", (PyCFunction)(void (*)(void))rebind, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__glue(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "fastopt._glue", .m_size = -1,
                                 .m_methods = methods};
    return PyArray_ImportNumPyAPI() < 0 ? NULL : PyModule_Create(&module);
}
#endif
