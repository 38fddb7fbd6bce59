"""The Numba backends: `cpu` and `cuda`, over the scalar code in `rules`, `element` and `formats`."""
