/* Refreshes a span table's pointers from this step's arrays or tensors, in nanoseconds each.
 *
 * Python validates a call once and shows the arrays to `remember`. After that, `rebind` accepts
 * only arrays of the same dtype and geometry that overlap nothing written. For anything else it
 * returns False, and Python validates afresh. It keeps no array alive. */
#pragma once

#include "tensors.h"

enum { WRITTEN = 1, OPTIONAL = 2, ANY_LENGTH = 4 }; /* mirrored in backends/matcher.py */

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
    Py_ssize_t length, written_count;
    bool sorted; /* `written` is up to date and has no overlap */
    entry *entries;
    extent *written;
    npy_intp *geometry;
} matcher;

static void release(PyObject *capsule) {
    matcher *m = PyCapsule_GetPointer(capsule, NULL);
    for (Py_ssize_t i = 0; i < m->length; i++) Py_DECREF(m->entries[i].dtype);
    free(m->entries), free(m->written), free(m->geometry), free(m);
}

static extent extent_of(PyArrayObject *array) {
    uintptr_t start = (uintptr_t)PyArray_DATA(array), bytes = (uintptr_t)PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        bytes *= (uintptr_t)PyArray_DIM(array, axis);
    return (extent){start, start + bytes};
}

/* remember([(dense array, slot address, flags, present), ...]) -> matcher
 * An array that is not present only shows what a later one must look like.
 *
 * remember(operands, device, type) is for a CUDA device. Arrays of `type` stand for its memory, and
 * are never read. That type must outlive the matcher. */
static PyObject *remember(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *operands;
    int device = ON_HOST;
    PyTypeObject *type = &PyArray_Type;
    if (!PyArg_ParseTuple(args, "O|iO!", &operands, &device, &PyType_Type, &type)) return NULL;
    meet_torch();
    Py_ssize_t length = PyList_Size(operands);
    if (length < 0) return NULL;
    matcher *m = calloc(1, sizeof *m);
    if (!m) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(m, NULL, release);
    if (!capsule) return free(m), NULL;

    PyArrayObject *array;
    unsigned long long slot;
    int flags, present;
    size_t axes = 0;
    for (Py_ssize_t i = 0; i < length; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(operands, i), "O!Kip", &PyArray_Type, &array, &slot,
                              &flags, &present))
            goto fail;
        axes += (size_t)PyArray_NDIM(array);
    }
    m->entries = calloc((size_t)length + 1, sizeof *m->entries);
    m->written = calloc((size_t)length + 1, sizeof *m->written);
    npy_intp *next = m->geometry = calloc(2 * axes + 1, sizeof *next);
    if (!m->entries || !m->written || !next) {
        PyErr_NoMemory();
        goto fail;
    }
    for (; m->length < length; m->length++) {
        PyArg_ParseTuple(PyList_GetItem(operands, m->length), "OKip", &array, &slot, &flags,
                         &present);
        int ndim = PyArray_NDIM(array);
        for (int axis = 0; axis < ndim; axis++) {
            next[axis] = PyArray_DIM(array, axis);
            next[ndim + axis] = PyArray_STRIDE(array, axis);
        }
        m->entries[m->length] = (entry){present ? extent_of(array) : (extent){0, 0},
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
    int64_t size = 1;
    if (e->flags & ANY_LENGTH || !describe_tensor(object, e->device, &t)) return false;
    PyArray_Descr *dtype = (PyArray_Descr *)e->dtype;
    npy_intp itemsize = PyDataType_ELSIZE(dtype);
    if (t.ndim != e->ndim || t.code != dlpack_code(dtype) || t.bits != 8 * itemsize) return false;
    for (int axis = 0; axis < e->ndim; axis++) {
        if (t.shape[axis] != e->shape[axis]) return false;
        size *= t.shape[axis];
    }
    if (size && (is_freed(object, &t) || (size == 1 && is_negated(object)))) return false;
    for (int axis = 0; axis < e->ndim; axis++) {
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

static bool sort_written(matcher *m) {
    m->written_count = 0;
    for (entry *e = m->entries; e < m->entries + m->length; e++) {
        if (e->flags & WRITTEN && e->bytes.start != e->bytes.end)
            m->written[m->written_count++] = e->bytes;
        e->moved = true;
    }
    qsort(m->written, (size_t)m->written_count, sizeof *m->written, by_start);
    for (Py_ssize_t i = 1; i < m->written_count; i++)
        if (m->written[i].start < m->written[i - 1].end) return false;
    return true;
}

static bool touches_written(const matcher *m, extent bytes) {
    /* The first that ends after `bytes` starts, found with no branch to guess. */
    Py_ssize_t low = 0;
    for (Py_ssize_t left = m->written_count; left > 0; left /= 2)
        low += (m->written[low + left / 2].end <= bytes.start) * (left - left / 2);
    return low < m->written_count && m->written[low].start < bytes.end && bytes.start != bytes.end;
}

static bool take_arrays(matcher *m, PyObject *const *lists, Py_ssize_t list_count) {
    entry *e = m->entries;
    bool any_moved = false;
    for (Py_ssize_t list = 0; list < list_count; list++) {
        if (!PyList_Check(lists[list])) return false;
        Py_ssize_t length = PyList_Size(lists[list]);
        if (length > m->entries + m->length - e) return false;
        for (Py_ssize_t i = 0; i < length; i++, e++) {
            prefetch_ahead(lists[list], i, length, 1);
            PyObject *object = PyList_GetItem(lists[list], i);
            bool absent = object == Py_None && e->flags & OPTIONAL;
            extent bytes = {0, 0};
            if (!absent && !locate(e, object, &bytes)) return false;
            if (bytes.start == e->bytes.start && bytes.end == e->bytes.end) continue;
            e->bytes = bytes;
            if (e->slot) *e->slot = bytes.start;
            any_moved = e->moved = true;
            if (e->flags & WRITTEN) m->sorted = false;
        }
    }
    if (m->sorted && !any_moved) return true;
    if (!m->sorted && !sort_written(m)) return false;
    for (e = m->entries; e < m->entries + m->length; e++) {
        if (e->moved && !(e->flags & WRITTEN) && touches_written(m, e->bytes)) return false;
        e->moved = false;
    }
    return true;
}

/* rebind(matcher, *lists) -> bool. The lists stand for the first entries; the rest have not moved.
 */
static PyObject *rebind(PyObject *module, PyObject *const *args, Py_ssize_t length) {
    (void)module;
    matcher *m = PyCapsule_GetPointer(length > 0 ? args[0] : Py_None, NULL);
    if (!m) return NULL;
    m->sorted = take_arrays(m, args + 1, length - 1);
    return PyBool_FromLong(m->sorted);
}
