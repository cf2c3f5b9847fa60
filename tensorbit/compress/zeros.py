"""Keep a pruned model's zeros while a user's own trainer runs."""

import weakref
from typing import Any

import torch
from scipy.special import bdtr as binomial_cdf
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorbit.errors import TensorbitError
from tensorbit.pattern import MAX_M, Pattern

PRUNED_SHARE = 0.45  # of zeros, which no rounding gives
CHECKED_ROWS = 512
LEAST_SURPRISE = 14  # groups that chance would leave with fewer zeros than any has: one matrix in a million has none


class _Zeros:
    def __init__(self, weight: nn.Parameter) -> None:
        self.weight = weakref.ref(weight)
        self.places = weight.detach() == 0  # a plain checkpoint has no other record of its mask

    def cleared(self, values: Tensor) -> Tensor:
        self.places = self.places.to(values.device)  # a trainer moves the model
        return values.masked_fill(self.places, 0)


def _pruned(matrices: list[nn.Parameter]) -> list[nn.Parameter]:
    """Rounding leaves zeros too: an eighth of the weights at 4 bits. Those lie anywhere, and not in every group.

    A small matrix cannot show a pattern beyond chance, so it need only fit one that another has shown.
    """
    fits = [_fitting_patterns(weight.detach()) for weight in matrices]
    shown = {pattern for own in fits for pattern, is_beyond_chance in own if is_beyond_chance}
    pruned = []
    for weight, own in zip(matrices, fits, strict=True):
        is_half_empty = weight.count_nonzero() <= weight.numel() * (1 - PRUNED_SHARE)
        if is_half_empty or any(pattern in shown for pattern, _ in own):
            pruned.append(weight)
    return pruned


def _fitting_patterns(weight: Tensor) -> list[tuple[Pattern, bool]]:
    """For each M, the sparsest N:M that its rows or its columns keep, and whether that is beyond chance."""
    patterns = []
    for rows in (weight, weight.mT):
        zeros = rows.flatten(0, -2)[:CHECKED_ROWS] == 0
        share = zeros.float().mean().item()
        for size in (size for size in range(2, MAX_M + 1) if zeros.shape[1] % size == 0):
            counts = zeros.reshape(-1, size).sum(1)
            if fewest := int(counts.min()):
                surprise = len(counts) * binomial_cdf(fewest - 1, size, share)
                patterns.append((Pattern(size - fewest, size), bool(surprise > LEAST_SURPRISE)))
    return patterns


def keep_zeros(model: nn.Module) -> int:
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = [weight for weight in model.parameters() if weight.ndim > 1 and id(weight) not in tables]
    pruned = _pruned(matrices)
    if not pruned:
        raise TensorbitError("This model has no pruned matrix. Load a folder that `tensorbit export` wrote.")
    all_zeros = [_Zeros(weight) for weight in pruned]
    for weight, zeros in zip(pruned, all_zeros, strict=True):
        if weight.requires_grad:
            weight.register_hook(zeros.cleared)

    @torch.no_grad()
    def restore(*_: Any) -> None:
        """Some optimizers, such as Muon, move a weight whose gradient is 0."""
        for zeros in all_zeros:
            weight = zeros.weight()
            if weight is not None:
                weight.copy_(zeros.cleared(weight))

    hook = register_optimizer_step_post_hook(restore)
    weakref.finalize(model, hook.remove)
    return len(pruned)
