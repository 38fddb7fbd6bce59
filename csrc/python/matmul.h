/* NumPy's matrix product as a fastopt_multiply. A ufunc's inner loop needs no GIL, and this one
 * calls whichever BLAS NumPy was built with. */
#pragma once

#include <numpy/ufuncobject.h>

static PyUFuncGenericFunction matmul_loops[2]; /* by fastopt_dtype */

static void multiply_with_numpy(const fastopt_product *x) {
    npy_intp size = x->dtype == FASTOPT_FLOAT64 ? 8 : 4, row = x->stride * size;
    char *arrays[] = {(char *)x->left, (char *)x->right, x->out};
    npy_intp lengths[] = {1, x->rows, x->batch, x->columns};
    npy_intp strides[] = {0, 0, 0, size, x->left_stride * size, row, size, row, size};
    matmul_loops[x->dtype](arrays, lengths, strides, NULL);
}

/* multiplier(numpy.matmul) -> the address of a fastopt_multiply */
static PyObject *multiplier(PyObject *module, PyObject *matmul) {
    (void)module;
    const PyUFuncObject *ufunc = (PyUFuncObject *)matmul;
    for (int i = 0; i < ufunc->ntypes; i++) {
        if (ufunc->types[3 * i] == NPY_FLOAT) matmul_loops[FASTOPT_FLOAT32] = ufunc->functions[i];
        if (ufunc->types[3 * i] == NPY_DOUBLE) matmul_loops[FASTOPT_FLOAT64] = ufunc->functions[i];
    }
    return PyLong_FromSize_t((uintptr_t)multiply_with_numpy);
}
