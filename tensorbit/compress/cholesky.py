"""Factor a positive definite matrix, and solve with the factor.

On AMD processors, torch's own routines reach a quarter of the speed of `linear`. So a CPU works in panels of
columns, which leaves nearly all the arithmetic to products.
"""

import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.matmul import linear

PANEL = 512  # columns


def cholesky(matrix: Tensor) -> Tensor:
    """The lower triangular L for which L L' is `matrix`."""
    if not _takes_panels(matrix):
        return _plain_cholesky(matrix)
    lower = matrix.new_zeros(matrix.shape)
    for panel in _panels(len(matrix)):
        start, stop = panel.start, panel.stop
        left = _less_product(matrix[start:, panel], lower[start:, :start], lower[panel, :start])
        corner = _plain_cholesky(left[: stop - start])
        lower[panel, panel] = corner
        lower[stop:, panel] = torch.linalg.solve_triangular(corner.T, left[stop - start :], upper=True, left=False)
    return lower


def divide(rows: Tensor, lower: Tensor) -> Tensor:
    """`rows` times the inverse of L L'."""
    if not _takes_panels(lower):
        return torch.cholesky_solve(rows.T, lower).T.contiguous()
    result = rows.new_empty(rows.shape)
    panels = _panels(len(lower))
    for panel in panels:
        left = _less_product(rows[:, panel], result[:, : panel.start], lower[panel, : panel.start])
        result[:, panel] = torch.linalg.solve_triangular(lower[panel, panel].T, left, upper=True, left=False)
    for panel in reversed(panels):
        left = _less_product(result[:, panel], result[:, panel.stop :], lower[panel.stop :, panel].T)
        result[:, panel] = torch.linalg.solve_triangular(lower[panel, panel], left, upper=False, left=False)
    return result


def _takes_panels(matrix: Tensor) -> bool:
    return matrix.is_cpu and len(matrix) > PANEL


def _panels(columns: int) -> list[slice]:
    return [slice(start, min(start + PANEL, columns)) for start in range(0, columns, PANEL)]


def _less_product(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """matrix - left right'"""
    return matrix - linear(left, right.contiguous())


def _plain_cholesky(matrix: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed.any():
        raise TensorbitError("its inputs are too nearly dependent to solve. Raise damping.")
    return factor
