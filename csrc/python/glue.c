/* The module fastopt._glue: recognises a step that is like the last one, so that Python need not.
 * It holds no policy and no message. Whatever it does not recognise, Python looks at. */
#ifndef Py_LIMITED_API /* a build of all of csrc, which has no Python */
#include "../fastopt.h"
#else
#include <Python.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "../fastopt.h"
#include "arrays.h"
#include "counts.h"

static bool same_dict(PyObject *first, PyObject *second) {
    if (!PyDict_Check(first) || !PyDict_Check(second) || PyDict_Size(first) != PyDict_Size(second))
        return false;
    Py_ssize_t at[2] = {0, 0};
    PyObject *keys[2], *values[2];
    while (PyDict_Next(first, &at[0], &keys[0], &values[0]) &&
           PyDict_Next(second, &at[1], &keys[1], &values[1]))
        if (keys[0] != keys[1] || values[0] != values[1]) return false;
    return true;
}

/* same_items(dicts, dicts) -> bool: whether two lists' dicts hold the very same objects. */
static PyObject *same_items(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    bool same = given == 2 && PyList_Check(args[0]) && PyList_Check(args[1]) &&
                PyList_Size(args[0]) == PyList_Size(args[1]);
    for (Py_ssize_t i = 0; same && i < PyList_Size(args[0]); i++)
        same = same_dict(PyList_GetItem(args[0], i), PyList_GetItem(args[1], i));
    return PyBool_FromLong(same);
}

/* values_of(dicts, keys) -> the values of a list's dicts, end to end, or None if their keys are not
 * the very objects in `keys`. */
static PyObject *values_of(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    if (given != 2 || !PyList_Check(args[0]) || !PyList_Check(args[1])) Py_RETURN_NONE;
    Py_ssize_t dicts = PyList_Size(args[0]), length = PyList_Size(args[1]), found = 0;
    PyObject *values = PyList_New(length), *key, *value;
    bool same = values;
    for (Py_ssize_t i = 0; same && i < dicts; i++) {
        PyObject *dict = PyList_GetItem(args[0], i);
        same = PyDict_Check(dict);
        for (Py_ssize_t at = 0; same && PyDict_Next(dict, &at, &key, &value); found++)
            if ((same = found < length && key == PyList_GetItem(args[1], found)))
                PyList_SetItem(values, found, Py_NewRef(value));
    }
    if (!values || (same && found == length)) return values;
    Py_DECREF(values);
    Py_RETURN_NONE;
}

#define FAST(function) \
    { #function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL }

static PyMethodDef methods[] = {
    {"remember", remember, METH_VARARGS, NULL},
    {"mirror", new_mirror, METH_O, NULL},
    FAST(rebind),
    FAST(load_counts),
    FAST(count_around),
    FAST(same_items),
    FAST(values_of),
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__glue(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "fastopt._glue", .m_size = -1,
                                 .m_methods = methods};
    return PyArray_ImportNumPyAPI() < 0 ? NULL : PyModule_Create(&module);
}
#endif
