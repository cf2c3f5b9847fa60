"""Estimate what changing one weight costs: its square, times its row's Fisher information, times its column's cost."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress import solvers
from tensorbit.compress.cholesky import cholesky
from tensorbit.planning.form import Form


@dataclass(frozen=True)
class LayerStatistics:
    gram: Tensor  # X'X of the layer's inputs
    fisher: Tensor  # G'G of the gradients at its outputs: the diagonal, or a block for each value head


def inverse_hessian(gram: Tensor, damping: float) -> Tensor:
    """Of the solver's objective. One over its diagonal is a column's cost, once the others have made up for it."""
    sizes = solvers.input_sizes(gram)
    inverse = torch.cholesky_inverse(cholesky(solvers.damped_hessian(gram, sizes, damping)))
    return inverse / sizes / sizes[:, None]


def expected_harm(saliency: Tensor, form: Form) -> Tensor:
    """A pruned weight loses all of its saliency, and a rounded one the share that is its format's noise."""
    noise = form.number_format.noise if form.number_format else 0.0
    if form.pattern is None:
        return noise * saliency.sum()
    kept = kernels.choose_mask(saliency.detach().contiguous(), form.pattern)
    return (saliency * torch.where(kept, noise, 1.0)).sum()
