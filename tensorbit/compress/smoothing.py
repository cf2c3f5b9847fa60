"""ADMM's linear step: multiply by penalty * (hessian + penalty)^-1, exactly or through a model of low rank."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from tensorbit.compress.cholesky import cholesky, divide
from tensorbit.matmul import linear, rough_dtype, rough_product

RANK_SHARE = 8  # the model has one direction for this many inputs
LEAST_OWN_VARIANCE = 0.05  # that the model leaves to each input

Smoother = Callable[[Tensor, float], Tensor]  # of a step and a penalty


def exact_smoother(hessian: Tensor) -> Smoother:
    """Each new penalty costs one inverse."""

    @lru_cache(maxsize=1)
    def inverse(penalty: float) -> Tensor:
        shifted = hessian / penalty
        shifted.diagonal().add_(1)
        return torch.cholesky_inverse(cholesky(shifted)).to(rough_dtype(hessian.device)).contiguous()

    return lambda step, penalty: linear(step, inverse(penalty))


def low_rank_smoother(hessian: Tensor) -> Smoother:
    """Take the Hessian as L L' + a diagonal, where L holds its strongest directions, and invert that by Woodbury."""
    rough = rough_dtype(hessian.device)
    loadings = _strongest_directions(hessian)
    own_variances = (hessian.diagonal() - loadings.square().sum(1)).clamp(min=LEAST_OWN_VARIANCE)

    @lru_cache(maxsize=1)
    def factors(penalty: float) -> tuple[Tensor, Tensor]:
        scaled = loadings / (own_variances + penalty)[:, None]
        core = linear(loadings.T, scaled.T)
        core.diagonal().add_(1)
        return scaled.T.to(rough).contiguous(), divide(scaled, cholesky(core)).to(rough)

    def smooth(step: Tensor, penalty: float) -> Tensor:
        down, up = factors(penalty)
        return (step / (own_variances + penalty)).sub_(linear(linear(step, down), up)).mul_(penalty)

    return smooth


def _strongest_directions(hessian: Tensor) -> Tensor:
    """[inputs, rank], by one round of subspace iteration. Each is scaled by what it has above the others' mean."""
    basis = torch.linalg.qr(hessian[::RANK_SHARE].T).Q
    basis = torch.linalg.qr(rough_product(hessian, basis)).Q
    values, vectors = torch.linalg.eigh(linear(linear(basis.T, hessian), basis.T))
    rest = (hessian.trace() - values.sum()) / (len(hessian) - len(values))
    return linear(basis, vectors.T) * (values - rest).clamp(min=0).sqrt()
