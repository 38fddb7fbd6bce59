/* The module fastopt._glue: recognises a step that is like the last one, so that Python need not.
 * It holds no policy and no message. Whatever it does not recognise, Python looks at. */
#if !defined(Py_LIMITED_API) && !defined(Py_GIL_DISABLED)
/* A build of all csrc, with no Python. */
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
#include "containers.h"
#include "counts.h"
#include "matmul.h"

#define FAST(function) \
    { #function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL }

static PyMethodDef methods[] = {
    {"remember", remember, METH_VARARGS, NULL},
    {"mirror", new_mirror, METH_O, NULL},
    {"multiplier", multiplier, METH_O, NULL},
    FAST(rebind),
    FAST(load_counts),
    FAST(count_around),
    FAST(same_items),
    FAST(values_of),
    FAST(grads_of),
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__glue(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "fastopt._glue", .m_size = -1,
                                 .m_methods = methods};
    PyObject *made = PyArray_ImportNumPyAPI() < 0 ? NULL : PyModule_Create(&module);
#ifdef Py_GIL_DISABLED
    if (made) PyUnstable_Module_SetGIL(made, Py_MOD_GIL_NOT_USED);
#endif
    return made;
}
#endif
