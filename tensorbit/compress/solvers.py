"""Choose and fit the N:M weights of one linear map, from the statistics of its inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress.cholesky import cholesky, divide
from tensorbit.compress.smoothing import Smoother, exact_smoother, low_rank_smoother
from tensorbit.matmul import linear, rough_dtype
from tensorbit.pattern import Pattern, ceil_div

PENALTY = 0.6  # ADMM's, as a share of the Hessian's diagonal
# The share of its dual that a step passes on. With all of it, the mask swings between two states and settles slowly.
CARRY = 0.8
STEPS = 5
WIDE_INPUTS = 2048
# With fewer tokens for each input, a wide Hessian's weak directions are mostly noise, which misleads the mask.
FEW_TOKENS = 3
ERROR_ROWS = 512  # spread over a layer, from which its reported error is taken
WEIGHTED_PENALTIES = tuple(0.05 * (2 / 0.05) ** (step / 31) for step in range(32))  # from 0.05 to 2
METRIC_DAMPING = 0.5
CG_STEPS = 8  # of conjugate gradients
ENERGY_LIMIT = 2.0  # the most by which restore_energy multiplies or divides a row's energy
SWEEP_COLUMNS = 128

Curvature = Callable[[Tensor], Tensor]  # the objective's Hessian, times a matrix of weights


@dataclass(frozen=True)
class Problem:
    """Minimise tr((W - target) hessian (W - target)') over N:M sparse W. The weights are W / scale."""

    target: Tensor  # [outputs, inputs]
    hessian: Tensor  # [inputs, inputs]
    scale: Tensor  # [inputs]
    tokens: int | None = None  # that `hessian` was gathered from


class Pruned(NamedTuple):
    weights: Tensor
    mask: Tensor  # True for the N weights of each group that are kept, even if one of them is 0


def pose(weight: Tensor, gram: Tensor, damping: float, tokens: int | None = None) -> Problem:
    """Restate  ||X (W - weight)'||^2 + damping ||(W - weight) D||^2,  D = diag(X'X)^(1/2),  with a unit diagonal.

    `gram` is X'X.
    """
    scale = input_sizes(gram)
    return Problem(weight * scale, damped_hessian(gram, scale, damping), scale, tokens)


def repaired(weight: Tensor, gram: Tensor, cross: Tensor, damping: float) -> Tensor:
    """The dense W that minimises  ||Y - X W'||^2 + damping ||(W - weight) D||^2,  where `cross` is Y'X."""
    scale = input_sizes(gram)
    hessian = damped_hessian(gram, scale, damping)
    anchor = hessian.diagonal() - gram.diagonal() / scale.square()  # the damping, and more for a dead input
    pull = torch.addcmul(cross / scale, weight, anchor * scale)
    return divide(pull, cholesky(hessian)).div_(scale)


def input_sizes(gram: Tensor, floor: float = 1e-12) -> Tensor:
    """The root of the diagonal. The floor, a share of its mean, makes a dead input cost next to nothing."""
    energy = gram.diagonal()
    least = (energy.mean() * floor).clamp(min=1e-30)
    return energy.clamp(min=least).sqrt()


def damped_hessian(gram: Tensor, sizes: Tensor, damping: float) -> Tensor:
    """The inputs' correlations, with `damping` added to the diagonal."""
    hessian = gram / sizes / sizes[:, None]
    hessian.diagonal().fill_(1 + damping)
    return hessian


def _invert_lower(factor: Tensor) -> Tensor:
    identity = torch.eye(len(factor), device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def obs_sweep(problem: Problem, pattern: Pattern) -> Pruned:
    """Remove weights column by column, each time moving the later columns to their optimum."""
    upper = _invert_lower(cholesky(problem.hessian.flip(0, 1))).flip(0, 1)  # upper' upper is the inverse Hessian
    weights = problem.target.clone()
    width = SWEEP_COLUMNS // pattern.m * pattern.m
    for start in range(0, weights.shape[1], width):
        stop = start + width
        block = weights[:, start:stop].contiguous()
        errors = kernels.sweep(block, upper[start:stop, start:stop].contiguous(), pattern)
        weights[:, start:stop] = block
        weights[:, stop:].addmm_(errors, upper[start:stop, stop:], alpha=-1)
    return Pruned(weights / problem.scale, kernels.choose_mask(weights.contiguous(), pattern))


def admm(problem: Problem, pattern: Pattern) -> Pruned:
    """Alternate between the damped optimum and its N:M projection."""
    inputs = len(problem.hessian)
    is_noisy = inputs >= WIDE_INPUTS and problem.tokens is not None and problem.tokens < FEW_TOKENS * inputs
    smoother = low_rank_smoother if is_noisy else exact_smoother
    penalty = PENALTY * problem.hessian[0, 0].item()
    smooth = smoother(problem.hessian, penalty)
    pruned = _alternate(problem.target, pattern, [smooth] * STEPS, CARRY)
    return Pruned(pruned.weights / problem.scale, pruned.mask)


def weighted_admm(problem: Problem, pattern: Pattern, metrics: Sequence[Tensor]) -> Pruned:
    """Minimise tr(G (W - target) hessian (W - target)'), with one metric G for each run of rows.

    G couples the rows, so error moves into the output directions that the model's loss minds least.
    """
    spectrum = torch.linalg.eigh(problem.hessian)
    targets = problem.target.split([len(metric) for metric in metrics])
    runs = [
        _weighted_rows(target, metric, problem.hessian, spectrum, pattern)
        for target, metric in zip(targets, metrics, strict=True)
    ]
    weights = torch.cat([run.weights for run in runs])
    return Pruned(weights / problem.scale, torch.cat([run.mask for run in runs]))


def _weighted_rows(
    target: Tensor, metric: Tensor, hessian: Tensor, spectrum: tuple[Tensor, Tensor], pattern: Pattern
) -> Pruned:
    """`spectrum` holds the eigenvalues and the eigenvectors of `hessian`."""
    rough = rough_dtype(target.device)
    scale = input_sizes(metric, floor=1e-3)[:, None]
    metric = metric / scale / scale.T / (1 + METRIC_DAMPING)
    metric.diagonal().fill_(1)
    row_values, row_vectors = torch.linalg.eigh(metric)
    column_values, column_vectors = spectrum
    eigenvalues = row_values.clamp(min=0)[:, None] * column_values.clamp(min=0)
    left = row_vectors.to(rough).contiguous()
    right = column_vectors.to(rough).contiguous()
    metric = metric.to(rough).contiguous()
    hessian = hessian.to(rough).contiguous()

    def smooth(step: Tensor, penalty: float) -> Tensor:
        """In the two eigenbases, the damped system is diagonal."""
        rotated = left.T @ step.to(rough) @ right * (penalty / (eigenvalues + penalty))
        return (left @ rotated.to(rough) @ right.T).float()

    def curvature(weights: Tensor) -> Tensor:
        return (metric @ weights.to(rough) @ hessian).float()

    target = target * scale
    smoothers = [partial(smooth, penalty=penalty) for penalty in WEIGHTED_PENALTIES]
    pruned = _alternate(target, pattern, smoothers, carry=WEIGHTED_PENALTIES[0] / WEIGHTED_PENALTIES[1])
    return Pruned(_fit_on_mask(target, pruned, curvature) / scale, pruned.mask)


def _alternate(target: Tensor, pattern: Pattern, smoothers: Sequence[Smoother], carry: float) -> Pruned:
    """ADMM, with one step for each smoother."""
    sparse = torch.empty_like(target)
    dual = torch.zeros_like(target)
    step = torch.zeros_like(target)
    kernels.project(step, target, 0.0, pattern, sparse, dual)
    for smooth in smoothers:
        step = smooth(step)
        kernels.project(step, target, carry, pattern, sparse, dual)
    return Pruned(sparse, kernels.choose_mask(sparse, pattern))


def _fit_on_mask(target: Tensor, start: Pruned, curvature: Curvature) -> Tensor:
    """Move the kept weights towards their optimum, by conjugate gradients."""
    weights = start.weights
    free = start.mask.float()
    residual = curvature(target - weights) * free
    direction = residual.clone()
    size = residual.square().sum()
    for _ in range(CG_STEPS):
        image = curvature(direction).mul_(free)
        bend = (direction * image).sum()
        length = torch.where(bend > 0, size / bend, 0)
        weights.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        previous_size = size
        size = residual.square().sum()
        momentum = torch.where(previous_size > 0, size / previous_size, 0)
        direction = torch.addcmul(residual, momentum, direction)
    return weights


def restore_energy(weights: Tensor, optimum: Tensor, gram: Tensor) -> Tensor:
    """Scale each row so that its output is as large as that of the dense `optimum`.

    Least squares shrinks what it cannot fit, and the shrinking would compound from block to block.
    """
    wanted, kept = _energies(gram, optimum, weights)
    ratio = (wanted / kept).nan_to_num(1).clamp(1 / ENERGY_LIMIT, ENERGY_LIMIT)
    return weights * ratio.sqrt()


def output_error(original: Tensor, changed: Tensor, gram: Tensor) -> float:
    """||X (changed - original)'|| / ||X original'||"""
    some = slice(None, None, ceil_div(len(original), ERROR_ROWS))
    lost, whole = (rows.sum().item() for rows in _energies(gram, changed[some] - original[some], original[some]))
    return math.sqrt(max(lost, 0) / whole) if whole > 0 else 0.0


def _energies(gram: Tensor, *matrices: Tensor) -> list[Tensor]:
    """||X w||^2 for each row w of each matrix."""
    rough = gram.to(rough_dtype(gram.device))
    return [(linear(matrix, rough) * matrix).sum(1, keepdim=True) for matrix in matrices]


def round_to(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """The stored type, without overflow to infinity."""
    limit = torch.finfo(dtype).max
    return weights.clamp(-limit, limit).to(dtype)
