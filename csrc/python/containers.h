/* Reads the lists and dicts that a front keeps, faster than Python can. */
#pragma once

#include "tensors.h"

static bool same_container(PyObject *first, PyObject *second) {
    if (PyList_Check(first) && PyList_Check(second)) {
        Py_ssize_t length = PyList_Size(first), i = 0;
        if (length != PyList_Size(second)) return false;
        while (i < length && PyList_GetItem(first, i) == PyList_GetItem(second, i)) i++;
        return i == length;
    }
    if (!PyDict_Check(first) || !PyDict_Check(second) || PyDict_Size(first) != PyDict_Size(second))
        return false;
    Py_ssize_t at[2] = {0, 0};
    PyObject *keys[2], *values[2];
    while (PyDict_Next(first, &at[0], &keys[0], &values[0]) &&
           PyDict_Next(second, &at[1], &keys[1], &values[1]))
        if (keys[0] != keys[1] || values[0] != values[1]) return false;
    return true;
}

/* same_items(first, second) -> bool: whether two lists' dicts or lists hold the very same objects.
 */
static PyObject *same_items(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    bool same = given == 2 && PyList_Check(args[0]) && PyList_Check(args[1]) &&
                PyList_Size(args[0]) == PyList_Size(args[1]);
    for (Py_ssize_t i = 0; same && i < PyList_Size(args[0]); i++) {
        PyObject *first = PyList_GetItem(args[0], i), *second = PyList_GetItem(args[1], i);
        WHILE_HOLDING(first, second, same = same_container(first, second));
    }
    return PyBool_FromLong(same);
}

/* A dict's entries lie behind its third word. Like all prefetching, this changes no result. */
static void prefetch_dicts(PyObject *dicts, Py_ssize_t i, Py_ssize_t length) {
    if (i + 12 >= length) return;
    __builtin_prefetch(PyList_GetItem(dicts, i + 12));
    PyObject *soon = PyList_GetItem(dicts, i + 6);
    if (!PyDict_Check(soon)) return;
    const char *entries = ((const char **)(soon + 1))[2];
    __builtin_prefetch(entries), __builtin_prefetch(entries + 64);
}

/* Puts a dict's values at `*found` and on, as long as its keys are those at the same places. */
static bool take_values(PyObject *dict, PyObject *keys, PyObject *values, Py_ssize_t *found) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0, length = PyList_Size(keys); PyDict_Next(dict, &at, &key, &value);) {
        if (*found == length || key != PyList_GetItem(keys, *found)) return false;
        PyList_SetItem(values, (*found)++, Py_NewRef(value));
    }
    return true;
}

/* values_of(dicts, keys) -> the values of a list's dicts, end to end, or None if their keys are not
 * the very objects in `keys`. */
static PyObject *values_of(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    if (given != 2 || !PyList_Check(args[0]) || !PyList_Check(args[1])) Py_RETURN_NONE;
    Py_ssize_t dicts = PyList_Size(args[0]), length = PyList_Size(args[1]), found = 0;
    PyObject *values = PyList_New(length);
    bool same = values;
    for (Py_ssize_t i = 0; same && i < dicts; i++) {
        prefetch_dicts(args[0], i, dicts);
        PyObject *dict = PyList_GetItem(args[0], i);
        same = PyDict_Check(dict);
        if (same) WHILE_HOLDING(dict, dict, same = take_values(dict, args[1], values, &found));
    }
    if (!values || (same && found == length)) return values;
    Py_DECREF(values);
    Py_RETURN_NONE;
}

/* grads_of(params) -> [param.grad for param in params] */
static PyObject *grads_of(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    Py_ssize_t length = PyList_Size(given == 1 ? args[0] : Py_None);
    PyObject *name = PyUnicode_InternFromString("grad");
    PyObject *grads = name && length >= 0 ? PyList_New(length) : NULL;
    for (Py_ssize_t i = 0; grads && i < length; i++) {
        prefetch_ahead(args[0], i, length, 4);
        PyObject *grad = PyObject_GetAttr(PyList_GetItem(args[0], i), name);
        if (grad)
            PyList_SetItem(grads, i, grad);
        else
            Py_CLEAR(grads);
    }
    Py_XDECREF(name);
    return grads;
}
