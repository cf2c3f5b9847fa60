"""numba kernels for the CPU."""
