"""Turn a block's dense weights into the forms that the plan gives them.

Start at block.py, which takes one block through passes.py (statistics), solvers.py (pruning) and quantize.py.
distill/ then trains the whole model.
"""
