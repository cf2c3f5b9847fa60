"""ADMM's linear step: multiply by penalty * (hessian + penalty)^-1, exactly or through a model of low rank."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tensorbit.compress.cholesky import cholesky, divide
from tensorbit.matmul import linear, rough_dtype, rough_product

RANK_SHARE = 8  # the model has one direction for this many inputs
LEAST_OWN_VARIANCE = 0.05  # that the model leaves to each input

Smoother = Callable[[Tensor], Tensor]


def exact_smoother(hessian: Tensor, penalty: float) -> Smoother:
    shifted = hessian / penalty
    shifted.diagonal().add_(1)
    inverse = torch.cholesky_inverse(cholesky(shifted))
    return partial(linear, weight=inverse.to(rough_dtype(hessian.device)).contiguous())


def low_rank_smoother(hessian: Tensor, penalty: float) -> Smoother:
    """Take the Hessian as L L' + a diagonal, where L holds its strongest directions, and invert that by Woodbury."""
    rough = rough_dtype(hessian.device)
    loadings = _strongest_directions(hessian)
    own_variances = (hessian.diagonal() - loadings.square().sum(1)).clamp(min=LEAST_OWN_VARIANCE)
    diagonal = own_variances + penalty
    scaled = loadings / diagonal[:, None]
    core = linear(loadings.T, scaled.T)
    core.diagonal().add_(1)
    down = scaled.T.to(rough).contiguous()
    up = divide(scaled, cholesky(core)).to(rough)
    return lambda step: (step / diagonal).sub_(linear(linear(step, down), up)).mul_(penalty)


def _strongest_directions(hessian: Tensor) -> Tensor:
    """[inputs, rank], by one round of subspace iteration. Each is scaled by what it has above the others' mean."""
    basis = torch.linalg.qr(hessian[::RANK_SHARE].T).Q
    basis = torch.linalg.qr(rough_product(hessian, basis)).Q
    values, vectors = torch.linalg.eigh(linear(linear(basis.T, hessian), basis.T))
    rest = (hessian.trace() - values.sum()) / (len(hessian) - len(values))
    return linear(basis, vectors.T) * (values - rest).clamp(min=0).sqrt()
