"""Mix each value head: store R V and O R^-1, with the R that makes V and O lose least when they are compressed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorbit.compress.rearrange.saliency import LayerStatistics, expected_harm, inverse_hessian
from tensorbit.planning.form import Form

STEPS = 150
RATE = 0.02  # Adam's; it falls linearly to 0
STEP_WEIGHTS = 1 << 19  # the most of each matrix that one step looks at


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # fp32 [outputs, inputs]
    statistics: LayerStatistics
    form: Form


def mixed_rows(mixing: Tensor, rows: Tensor) -> Tensor:
    """R V, for [heads, width, width] and V or its bias."""
    return (mixing @ rows.reshape(*mixing.shape[:2], -1)).reshape(rows.shape)


def unmixed_columns(inverse: Tensor, output: Tensor) -> Tensor:
    """O R^-1. The query heads that share a value head lie side by side."""
    heads, width, _ = inverse.shape
    by_head = output.reshape(len(output), heads, -1, width)
    return torch.einsum("rhqi,hij->rhqj", by_head, inverse).reshape(output.shape)


def _diagonal_blocks(matrix: Tensor, heads: int, width: int) -> Tensor:
    """[value heads, query heads of each, width, width]"""
    count = len(matrix) // width
    blocks = matrix.view(count, width, count, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    return blocks.reshape(heads, -1, width, width)


def _diagonal_in_new_basis(blocks: Tensor, inverse: Tensor) -> Tensor:
    """diag(R^-T B R^-1). The Fisher matrix of V's outputs and the inverse Hessian of O's inputs both change so."""
    return (blocks @ inverse * inverse).sum(-2)


def _sample(count: int, share: float, random: torch.Generator, device: torch.device) -> Tensor:
    return torch.randperm(count, generator=random)[: max(1, round(share * count))].to(device)


def find_mixing(values: Projection, output: Projection, damping: float, seed: int) -> Tensor:
    """R = exp(A) for each head, as [heads, width, width]. Adam minimises the expected harm of both matrices."""
    heads, width, _ = values.statistics.fisher.shape
    device = values.weight.device
    # What R leaves alone goes into the weights: V's column costs, and O's row Fisher.
    value_weights = values.weight / inverse_hessian(values.statistics.gram, damping).diagonal().sqrt()
    output_weights = output.weight * output.statistics.fisher.sqrt()[:, None]
    output_blocks = _diagonal_blocks(inverse_hessian(output.statistics.gram, damping), heads, width)
    group = values.form.pattern.m if values.form.pattern else 1
    value_groups = value_weights.unflatten(1, (-1, group))
    random = torch.Generator().manual_seed(seed)

    def harm(mixing: Tensor) -> Tensor:
        """From a random part of each matrix, if it is large."""
        inverse = torch.linalg.inv(mixing)
        groups = _sample(value_groups.shape[1], min(1, STEP_WEIGHTS / value_weights.numel()), random, device)
        fisher = _diagonal_in_new_basis(values.statistics.fisher, inverse).reshape(-1, 1)
        value_saliency = mixed_rows(mixing, value_groups[:, groups].flatten(1)).square() * fisher
        value_harm = expected_harm(value_saliency, values.form) * value_groups.shape[1] / len(groups)

        rows = _sample(len(output_weights), min(1, STEP_WEIGHTS / output_weights.numel()), random, device)
        inverse_diagonal = _diagonal_in_new_basis(output_blocks, inverse[:, None]).flatten()
        output_saliency = unmixed_columns(inverse, output_weights[rows]).square() / inverse_diagonal
        return value_harm + expected_harm(output_saliency, output.form) * len(output_weights) / len(rows)

    def mixing_of(exponent: Tensor) -> Tensor:
        """If only one matrix is pruned, nothing keeps R from making a head's channels alike. Each weight then
        looks spare, though half of them together are not. So R is held to a rotation there."""
        if values.form.pattern and output.form.pattern:
            return torch.linalg.matrix_exp(exponent)
        return torch.linalg.matrix_exp(exponent - exponent.mT)

    exponent = torch.zeros(heads, width, width, device=device, requires_grad=True)
    at_start = harm(mixing_of(exponent.detach())).clamp(min=1e-30)
    adam = torch.optim.Adam([exponent])
    for step in range(STEPS):
        adam.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        adam.zero_grad()
        with torch.enable_grad():
            (harm(mixing_of(exponent)) / at_start).backward()
        adam.step()
    return mixing_of(exponent.detach())
