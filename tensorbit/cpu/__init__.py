"""numba kernels for the CPU, reached through tensorbit.kernels and the compiled Llama step.

Start with program.py, which runs lists of ops on threads. sparsity.py has the kernels that pruning uses.
simd.py and jit.py are the tools that all are written with.
"""

from tensorbit.cpu.processor import add_arm_features

add_arm_features()
