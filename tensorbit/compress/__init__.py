"""Turn a block's dense weights into the forms that the plan gives them.

For pruning, start at block.py, which takes one block through passes.py and solvers.py.
For rounding, statistics.py gathers each Hessian, and rounder.py gives it to quantize.py.
distill/ then trains the whole model.
"""
