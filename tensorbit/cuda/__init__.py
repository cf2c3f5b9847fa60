"""numba.cuda twins of the CPU kernels, reached through tensorbit.kernels.

Start with launch.py, which gives each kernel of kernels.py and products.py its grid. dispatch.py starts them.
"""
