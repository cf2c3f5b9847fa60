"""What only the original Tensorbit's commands need: pruning one file at a time, and mock models.

Start at single_file.py, which is all that `tb-prune --model` does.
"""
