"""The CUDA backend: loops and reductions around the scalar code that the CPU's kernels use."""
