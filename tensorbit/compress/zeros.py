"""Keep a pruned model's zeros while a user's own trainer runs."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorbit.errors import TensorbitError
from tensorbit.pattern import MAX_M


class _Zeros:
    def __init__(self, weight: nn.Parameter) -> None:
        self.weight = weakref.ref(weight)
        self.places = weight.detach() == 0  # a plain checkpoint has no other record of its mask

    def cleared(self, values: Tensor) -> Tensor:
        self.places = self.places.to(values.device)  # a trainer moves the model
        return values.masked_fill(self.places, 0)


def keep_zeros(model: nn.Module) -> int:
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = [weight for weight in model.parameters() if weight.ndim > 1 and id(weight) not in tables]
    pruned = [weight for weight in matrices if weight.count_nonzero() <= weight.numel() * (1 - 1 / MAX_M)]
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
