"""Choose and fit the N:M weights of one linear map, from the statistics of its inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress.cholesky import cholesky, divide
from tensorbit.compress.smoothing import Smoother, exact_smoother, low_rank_smoother
from tensorbit.matmul import linear, rough_dtype
from tensorbit.pattern import Pattern, ceil_div

PENALTIES = (0.08, 0.18, 0.4, 0.9, 2.0)  # ADMM's rising penalty; each costs one inverse
STEPS_PER_PENALTY = 6
# From this many inputs on, the solver is most of a run. Two penalties leave about 1% more error in a third of the time.
WIDE_INPUTS = 2048
WIDE_PENALTIES = (0.3, 0.9)
WIDE_CG_STEPS = 3
# With fewer tokens for each input, a wide Hessian's weak directions are mostly noise, which misleads the mask.
FEW_TOKENS = 3
ERROR_ROWS = 512  # spread over a layer, from which its reported error is taken
WEIGHTED_PENALTIES = tuple(0.05 * (2 / 0.05) ** (step / 31) for step in range(32))  # from 0.05 to 2
METRIC_DAMPING = 0.5
CG_STEPS = 8  # of conjugate gradients
ENERGY_LIMIT = 2.0  # the most by which restore_energy multiplies or divides a row's energy
SWEEP_COLUMNS = 128
# The dimensions that one linear system spans.
EACH_ROW = (1,)
WHOLE_MATRIX = (0, 1)

Curvature = Callable[[Tensor], Tensor]  # the objective's Hessian, times a matrix of weights


@dataclass(frozen=True)
class Problem:
    """Minimise tr((W - target) hessian (W - target)') over N:M sparse W. The weights are W / scale."""

    target: Tensor  # [outputs, inputs]
    hessian: Tensor  # [inputs, inputs]
    scale: Tensor  # [inputs]
    factor: Tensor  # the Cholesky factor of `hessian` with its rows and columns reversed
    tokens: int | None = None  # that `hessian` was gathered from


class Pruned(NamedTuple):
    weights: Tensor
    mask: Tensor  # True for the N weights of each group that are kept, even if one of them is 0


def pose(weight: Tensor, gram: Tensor, cross: Tensor | None, damping: float, tokens: int | None = None) -> Problem:
    """Restate  ||Y - X W'||^2 + damping ||(W - weight) D||^2,  D = diag(X'X)^(1/2),  with a unit diagonal.

    `gram` is X'X and `cross` is Y'X. Without `cross`, Y is X weight'.
    """
    scale = input_sizes(gram)
    hessian = damped_hessian(gram, scale, damping)
    factor = cholesky(hessian.flip(0, 1))
    if cross is None:
        return Problem(weight * scale, hessian, scale, factor, tokens)
    anchor = hessian.diagonal() - gram.diagonal() / scale.square()  # the damping, and more for a dead input
    pull = torch.addcmul(cross / scale, weight, anchor * scale)
    return Problem(divide(pull.flip(1), factor).flip(1), hessian, scale, factor, tokens)


def pose_from_dense_inputs(weight: Tensor, gram: Tensor, cross: Tensor, damping: float, tokens: int) -> Problem:
    """As `pose`, where Y is Z weight', and `cross` is Z'X. One map from X to Z serves any number of rows."""
    problem = pose(torch.eye(len(gram), device=gram.device), gram, cross, damping, tokens)
    return replace(problem, target=linear(weight, problem.target.T))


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
    upper = _invert_lower(problem.factor).flip(0, 1)  # upper' upper is the inverse Hessian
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
    """Alternate between the damped optimum and its N:M projection, then solve on the chosen mask."""
    inputs = len(problem.hessian)
    is_wide = inputs >= WIDE_INPUTS
    is_noisy = is_wide and problem.tokens is not None and problem.tokens < FEW_TOKENS * inputs
    smoother = low_rank_smoother if is_noisy else exact_smoother
    penalties = WIDE_PENALTIES if is_wide else PENALTIES
    schedule = [penalty for penalty in penalties for _ in range(STEPS_PER_PENALTY)]
    pruned = _alternate(problem.target, pattern, schedule, smoother(problem.hessian))
    curvature = partial(linear, weight=problem.hessian.to(rough_dtype(problem.target.device)))
    weights = _fit_on_mask(problem.target, pruned, curvature, EACH_ROW, WIDE_CG_STEPS if is_wide else CG_STEPS)
    return Pruned(weights / problem.scale, pruned.mask)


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
    pruned = _alternate(target, pattern, WEIGHTED_PENALTIES, smooth)
    return Pruned(_fit_on_mask(target, pruned, curvature, WHOLE_MATRIX, CG_STEPS) / scale, pruned.mask)


def _alternate(target: Tensor, pattern: Pattern, schedule: Sequence[float], smooth: Smoother) -> Pruned:
    """ADMM. `smooth(d, penalty)` is penalty * (A + penalty)^-1 d, where A is the objective's curvature."""
    sparse = torch.empty_like(target)
    dual = torch.zeros_like(target)
    step = torch.zeros_like(target)
    kernels.project(step, target, 0.0, pattern, sparse, dual)
    for penalty, following in zip(schedule, [*schedule[1:], schedule[-1]], strict=True):
        step = smooth(step, penalty)
        kernels.project(step, target, penalty / following, pattern, sparse, dual)
    return Pruned(sparse, kernels.choose_mask(sparse, pattern))


def _fit_on_mask(target: Tensor, start: Pruned, curvature: Curvature, coupled: tuple[int, ...], steps: int) -> Tensor:
    residual = curvature(target - start.weights)
    return conjugate_gradients(start.weights, start.mask, residual, curvature, coupled, steps)


def conjugate_gradients(
    weights: Tensor, free: Tensor, residual: Tensor, curvature: Curvature, coupled: tuple[int, ...], steps: int
) -> Tensor:
    """Move the `free` weights to their optimum, in place. Each system spans the `coupled` dimensions."""
    free = free.float()
    residual = residual * free
    direction = residual.clone()
    size = residual.square().sum(coupled, keepdim=True)
    for _ in range(steps):
        image = curvature(direction).mul_(free)
        bend = (direction * image).sum(coupled, keepdim=True)
        length = torch.where(bend > 0, size / bend, 0)
        weights.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        previous_size = size
        size = residual.square().sum(coupled, keepdim=True)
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
