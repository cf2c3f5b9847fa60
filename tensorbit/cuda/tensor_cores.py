"""Prompts and batches through a 2:4 matrix, on sparse tensor cores where a first timing shows that it pays."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LEAST_TOKENS = 16
TOLERANCE = 0.02  # of the outputs' size, since inputs and outputs are rounded to 16 bits
SPARE = 0.25  # of the card, which the second copies of the weights leave free
Product = Callable[[Tensor], Tensor]


def convert(weight: Tensor) -> Any:
    """Make a semi-structured tensor. Raises where the card, the type or the shape does not allow it."""
    free, total = torch.cuda.mem_get_info(weight.device)
    if torch.cuda.get_device_capability(weight.device) < (8, 0) or free - weight.nbytes < SPARE * total:
        raise RuntimeError("no sparse tensor cores, or no room")
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse.to_sparse_semi_structured(weight)


def seconds(product: Product, inputs: Tensor) -> float:
    """Time a product, after a first call, which may compile."""
    product(inputs)[0, 0].item()
    began = time.perf_counter()
    product(inputs)[0, 0].item()
    return time.perf_counter() - began


@dataclass
class Choice:
    """A product that tries the tensor cores on its first large batch, and keeps the faster way."""

    plain: Product
    weight: Callable[[], Tensor]  # with its zeros, in 16 bits
    chosen: Product | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.shape[0] < LEAST_TOKENS:
            return self.plain(inputs)
        if self.chosen is None:
            self.chosen = self._choose(inputs)
        return self.chosen(inputs)

    def _choose(self, inputs: Tensor) -> Product:
        with suppress(RuntimeError):
            sparse = convert(self.weight())

            def product(batch: Tensor) -> Tensor:
                return torch.nn.functional.linear(batch.to(sparse.dtype), sparse).float().contiguous()

            expected = self.plain(inputs)
            agrees = (product(inputs) - expected).abs().max() <= TOLERANCE * expected.abs().max()
            if agrees and seconds(product, inputs) < seconds(self.plain, inputs):
                return product
        return self.plain
