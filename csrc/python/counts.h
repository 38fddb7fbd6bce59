/* Keeps the caller's scalars, such as torch's `step`, equal to the clocks that kernels count in. */
#pragma once

#include "tensors.h"

typedef struct {
    fastopt_clock *clock;
    int carried; /* which of the clock's carried numbers it is, or -1 for the step */
    int type;    /* NPY_FLOAT or NPY_DOUBLE */
    void *scalar;
    int64_t step_loaded;
} count;

typedef struct {
    Py_ssize_t length;
    count counts[];
} mirror;

static void release_mirror(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, NULL)); }

/* mirror([(address of a clock, carried), ...]) -> mirror */
static PyObject *new_mirror(PyObject *module, PyObject *places) {
    (void)module;
    Py_ssize_t length = PyList_Size(places);
    if (length < 0) return NULL;
    mirror *m = calloc(1, sizeof *m + (size_t)length * sizeof(count));
    if (!m) return PyErr_NoMemory();
    for (; m->length < length; m->length++) {
        unsigned long long clock;
        count *c = &m->counts[m->length];
        if (!PyArg_ParseTuple(PyList_GetItem(places, m->length), "Ki", &clock, &c->carried))
            return free(m), NULL;
        c->clock = (fastopt_clock *)(uintptr_t)clock;
    }
    meet_torch();
    PyObject *capsule = PyCapsule_New(m, NULL, release_mirror);
    if (!capsule) free(m);
    return capsule;
}

/* Whether `object` is a writable 0-d float32 or float64 on the host. If so, `c` points at it. */
static bool locate_scalar(count *c, PyObject *object) {
    if (PyArray_CheckExact(object)) {
        PyArrayObject *array = (PyArrayObject *)object;
        c->scalar = PyArray_DATA(array), c->type = PyArray_TYPE(array);
        return PyArray_NDIM(array) == 0 && PyArray_ISBEHAVED(array) &&
               (c->type == NPY_FLOAT || c->type == NPY_DOUBLE);
    }
    dlpack_tensor t;
    if (!describe_tensor(object, ON_HOST, &t) || t.ndim || t.code != DLPACK_FLOAT) return false;
    c->scalar = t.data + t.byte_offset, c->type = t.bits == 32 ? NPY_FLOAT : NPY_DOUBLE;
    return t.bits >= 32 && !is_freed(object, &t);
}

static double value_of(const count *c) {
    return c->type == NPY_FLOAT ? *(const float *)c->scalar : *(const double *)c->scalar;
}

/* load_counts(mirror, scalars) -> bool: whether each is a count, which its clock now has. */
static PyObject *load_counts(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    mirror *m = PyCapsule_GetPointer(given == 2 ? args[0] : Py_None, NULL);
    if (!m) return NULL;
    if (!PyList_Check(args[1]) || PyList_Size(args[1]) != m->length) Py_RETURN_FALSE;
    for (Py_ssize_t i = 0; i < m->length; i++) {
        prefetch_ahead(args[1], i, m->length, 1);
        if (!locate_scalar(&m->counts[i], PyList_GetItem(args[1], i))) Py_RETURN_FALSE;
        __builtin_prefetch(m->counts[i].scalar);
    }
    for (count *c = m->counts; c < m->counts + m->length; c++) {
        double value = value_of(c);
        if (c->carried < 0 ? !(value >= 0 && value < 0x1p62 && value == (double)(int64_t)value)
                           : !isfinite(value))
            Py_RETURN_FALSE;
        if (c->carried < 0)
            c->clock->step = (int64_t)value;
        else
            c->clock->carried[c->carried] = value;
        c->step_loaded = c->clock->step;
    }
    Py_RETURN_TRUE;
}

/* count_around(mirror, step) -> step(), after which the scalars last loaded are up to date. */
static PyObject *count_around(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    mirror *m = PyCapsule_GetPointer(given == 2 ? args[0] : Py_None, NULL);
    PyObject *result = m ? PyObject_CallNoArgs(args[1]) : NULL;
    for (Py_ssize_t i = 0; result && i < m->length; i++) {
        const count *c = &m->counts[i];
        /* Adding, and not overwriting, keeps the steps of other processes that share the count. */
        double value = c->carried < 0 ? value_of(c) + (double)(c->clock->step - c->step_loaded)
                                      : c->clock->carried[c->carried];
        if (c->type == NPY_FLOAT)
            *(float *)c->scalar = (float)value;
        else
            *(double *)c->scalar = value;
    }
    return result;
}
