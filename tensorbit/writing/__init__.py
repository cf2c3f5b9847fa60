"""Text that a model writes for its own calibration, evaluation or distillation.

Start at `own_text.default_windows`, which joins it to the passages of `data.broad_text`.
"""
