"""The sums over tokens from which a layer is solved."""

import torch
from torch import Tensor

from tensorbit.matmul import add_gram, linear, mirror, tf32, transposed

WAITING_TOKENS = 4096  # are added at once, which is quicker than a batch at a time


class Moments:
    """X'X and Y'X for a layer's inputs X and targets Y. They are multiplied in `dtype`, and summed in fp32."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self.tokens = 0
        self._dtype = dtype
        self._lower = torch.zeros(width, width, device=device)  # the lower triangle of X'X
        self._cross: Tensor | None = None
        self._inputs: list[Tensor] = []
        self._targets: list[Tensor] = []

    def add(self, inputs: Tensor, targets: Tensor | None = None) -> None:
        if not len(inputs):
            return
        self.tokens += len(inputs)
        # These are copies, since the rest of a block may change its activations in place.
        self._inputs.append(inputs.to(self._dtype, copy=True))
        if targets is not None:
            self._targets.append(targets.to(self._dtype, copy=True))
        if sum(map(len, self._inputs)) >= WAITING_TOKENS:
            self._add_waiting()

    @tf32()
    def _add_waiting(self) -> None:
        if not self._inputs:
            return
        columns = transposed(torch.cat(self._inputs))
        self._inputs.clear()
        add_gram(self._lower, columns)
        if self._targets:
            product = linear(transposed(torch.cat(self._targets)), columns)
            self._targets.clear()
            self._cross = product if self._cross is None else self._cross.add_(product)

    def gram(self) -> Tensor:
        self._add_waiting()
        return mirror(self._lower)

    def cross(self) -> Tensor | None:
        """None if no targets were given."""
        self._add_waiting()
        return self._cross
