"""numba.cuda twins of the CPU kernels, reached through tensorbit.kernels."""
