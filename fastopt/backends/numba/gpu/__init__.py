"""The CUDA backend: loops and reductions around the scalar code that the CPU's kernels use.

It is not called `cuda`: numba-cuda's import hook takes over any name with "numba.cuda" in it.
"""
