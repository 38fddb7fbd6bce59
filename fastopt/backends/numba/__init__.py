"""The Numba backend on the CPU. CUDA shares its scalar code: `rules`, `element` and `formats`."""
