"""The Numba backends, `cpu` and `cuda`. They share `rules`, `element` and `formats`."""
