"""Choose and fit the N:M weights of one linear map, from the statistics of its inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.errors import TensorbitError
from tensorbit.matmul import linear, rough_dtype
from tensorbit.pattern import Pattern

PENALTIES = (0.08, 0.18, 0.4, 0.9, 2.0)  # ADMM's rising penalty; each costs one inverse
STEPS_PER_PENALTY = 6
WEIGHTED_PENALTIES = tuple(0.05 * (2 / 0.05) ** (step / 31) for step in range(32))
METRIC_DAMPING = 0.5
CG_STEPS = 8
ENERGY_LIMIT = 2.0  # the most by which restore_energy multiplies or divides it
SWEEP_COLUMNS = 128
Curvature = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Problem:
    """Minimise tr((W - target) hessian (W - target)') over N:M sparse W; the weights are W / scale."""

    target: Tensor  # [outputs, inputs]
    hessian: Tensor  # [inputs, inputs]
    scale: Tensor  # [inputs]
    factor: Tensor  # the Cholesky factor of `hessian` with its rows and columns reversed


def pose(weight: Tensor, gram: Tensor, cross: Tensor | None, damping: float) -> Problem:
    """Restate  ||Y - X W'||^2 + damping ||(W - weight) D||^2,  D = diag(X'X)^(1/2),  with unit diagonal.

    `gram` is X'X and `cross` is Y'X. Without `cross`, Y is X weight'.
    """
    scale = _scales(gram, 1e-12)  # a dead input costs next to nothing
    hessian = gram / scale / scale[:, None]
    hessian.diagonal().fill_(1 + damping)
    factor = _cholesky(hessian.flip(0, 1))
    target = weight * scale
    if cross is not None:
        pull = (cross - linear(weight, gram)) / scale
        target += torch.cholesky_solve(pull.flip(1).T, factor).T.flip(1)
    return Problem(target, hessian, scale, factor)


def _scales(gram: Tensor, floor: float) -> Tensor:
    energy = gram.diagonal()
    return energy.clamp(min=(energy.mean() * floor).clamp(min=1e-30)).sqrt()


def _cholesky(matrix: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed.any():
        raise TensorbitError("its inputs are too nearly dependent to solve. Raise damping.")
    return factor


def _invert_lower(factor: Tensor) -> Tensor:
    identity = torch.eye(len(factor), device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def obs_sweep(problem: Problem, pattern: Pattern) -> Tensor:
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
    return weights / problem.scale


def admm(problem: Problem, pattern: Pattern) -> Tensor:
    """Alternate between the damped optimum and its N:M projection, then solve on the chosen support."""
    rough = rough_dtype(problem.target.device)

    @lru_cache(maxsize=1)
    def smoother(penalty: float) -> Tensor:
        shifted = problem.hessian / penalty
        shifted.diagonal().add_(1)
        return torch.cholesky_inverse(_cholesky(shifted)).to(rough).contiguous()

    schedule = [penalty for penalty in PENALTIES for _ in range(STEPS_PER_PENALTY)]
    sparse = _alternate(problem.target, pattern, schedule, lambda step, penalty: linear(step, smoother(penalty)))
    smoother.cache_clear()
    apply = partial(linear, weight=problem.hessian.to(rough))
    return _fit_support(problem.target, sparse, apply, (1,)) / problem.scale


def weighted_admm(problem: Problem, metrics: Sequence[Tensor], pattern: Pattern) -> Tensor:
    """Minimise tr(G (W - target) hessian (W - target)'), with one metric G for each run of rows.

    G couples the rows, so error moves into the output directions that the model's loss minds least.
    """
    spectrum = torch.linalg.eigh(problem.hessian)
    targets = problem.target.split([len(metric) for metric in metrics])
    solved = [_weighted_rows(*pair, problem.hessian, spectrum, pattern) for pair in zip(targets, metrics, strict=True)]
    return torch.cat(solved) / problem.scale


def _weighted_rows(target: Tensor, metric: Tensor, hessian: Tensor, spectrum: Any, pattern: Pattern) -> Tensor:
    rough, scale = rough_dtype(target.device), _scales(metric, 1e-3)[:, None]
    metric = metric / scale / scale.T / (1 + METRIC_DAMPING)
    metric.diagonal().fill_(1)
    values, vectors = torch.linalg.eigh(metric)
    curvature = values.clamp(min=0)[:, None] * spectrum.eigenvalues.clamp(min=0)
    left, right, metric, hessian = (x.to(rough).contiguous() for x in (vectors, spectrum.eigenvectors, metric, hessian))

    def smooth(step: Tensor, penalty: float) -> Tensor:
        """In the two eigenbases, the damped system is diagonal."""
        rotated = left.T @ step.to(rough) @ right * (penalty / (curvature + penalty))
        return (left @ rotated.to(rough) @ right.T).float()

    target = target * scale
    sparse = _alternate(target, pattern, WEIGHTED_PENALTIES, smooth)
    fitted = _fit_support(target, sparse, lambda x: (metric @ x.to(rough) @ hessian).float(), (0, 1))
    return fitted / scale


def _alternate(
    target: Tensor, pattern: Pattern, schedule: Sequence[float], smooth: Callable[[Tensor, float], Tensor]
) -> Tensor:
    """ADMM. `smooth(d, penalty)` is penalty * (A + penalty)^-1 d, where A is the objective's curvature."""
    sparse, dual, step = torch.empty_like(target), torch.zeros_like(target), torch.zeros_like(target)
    kernels.project(step, target, 0.0, pattern, sparse, dual)
    for penalty, following in zip(schedule, [*schedule[1:], schedule[-1]], strict=True):
        step = smooth(step, penalty)
        kernels.project(step, target, penalty / following, pattern, sparse, dual)
    return sparse


def _fit_support(target: Tensor, weights: Tensor, curvature: Curvature, coupled: tuple[int, ...]) -> Tensor:
    return conjugate_gradients(weights, curvature(target - weights), curvature, coupled, CG_STEPS)


def conjugate_gradients(
    weights: Tensor, residual: Tensor, curvature: Curvature, coupled: tuple[int, ...], steps: int
) -> Tensor:
    """Move the non-zeros to their optimum, in place. Each system spans the `coupled` dimensions."""
    support = (weights != 0).float()
    residual = residual * support
    direction, size = residual.clone(), residual.square().sum(coupled, keepdim=True)
    for _ in range(steps):
        image = curvature(direction).mul_(support)
        bend = (direction * image).sum(coupled, keepdim=True)
        length = torch.where(bend > 0, size / bend, 0)
        weights.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        previous, size = size, residual.square().sum(coupled, keepdim=True)
        direction = torch.addcmul(residual, torch.where(previous > 0, size / previous, 0), direction)
    return weights


def restore_energy(weights: Tensor, optimum: Tensor, gram: Tensor) -> Tensor:
    """Scale each row so that its output is as large as that of the dense `optimum`.

    Least squares shrinks what it cannot fit, and the shrinking would compound from block to block.
    """
    wanted, kept = _energies(gram, optimum, weights)
    return weights * (wanted / kept).nan_to_num(1).clamp(1 / ENERGY_LIMIT, ENERGY_LIMIT).sqrt()


def output_error(original: Tensor, pruned: Tensor, gram: Tensor) -> float:
    """||X (pruned - original)'|| / ||X original'||"""
    lost, whole = (rows.sum().item() for rows in _energies(gram, pruned - original, original))
    return math.sqrt(max(lost, 0) / whole) if whole > 0 else 0.0


def _energies(gram: Tensor, *matrices: Tensor) -> list[Tensor]:
    """||X w||^2 for each row w of each matrix."""
    rough = gram.to(rough_dtype(gram.device))
    return [(linear(matrix, rough) * matrix).sum(1, keepdim=True) for matrix in matrices]


def round_to(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """The stored type, without overflow to infinity."""
    limit = torch.finfo(dtype).max
    return weights.clamp(-limit, limit).to(dtype)
