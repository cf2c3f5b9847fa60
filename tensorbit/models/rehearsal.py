"""Prove that an architecture can be streamed, from its config and tensor shapes alone."""

from typing import Any

import numpy as np
import torch

from tensorbit.dtypes import DTYPES, bits
from tensorbit.errors import TensorbitError, first_line
from tensorbit.formats.store import Store
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer


class Blank(Store):
    """Stands in for weights that are not downloaded yet. Untouched zeros take no memory."""

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        array = np.zeros(entry.shape, DTYPES[entry.dtype].numpy)
        if infinity := DTYPES[entry.dtype].infinity:  # small varied numbers, so that tokens differ
            start = bits(array.reshape(-1))[: 1 << 16]
            start[:] = infinity // 2 - np.arange(len(start)) % 251
        return array


def rehearse(network: Network, samples: torch.Tensor) -> None:
    """`samples` are two different inputs."""
    try:
        streamer = Streamer(network, samples)
        with streamer.embeddings():
            one, other = streamer.trace(samples[:1]), streamer.trace(samples[1:])
        if not all(_equal(a[1], b[1]) for a, b in zip(one, other, strict=True)):
            raise ValueError("its blocks share state, or see the input by another path")
        for block, (hidden, _) in enumerate(one):
            with network.loaded(block, lambda layer: lambda x: x.new_zeros(len(x), layer.shape[0])):
                output = streamer.call(block, hidden)
            if output.is_meta or output.shape != hidden.shape:
                raise ValueError("a block changes the shape of its input, or reads a matrix directly")
    except Exception as error:
        raise TensorbitError(
            f"{network.label} ({type(network.model).__name__}) cannot be streamed block by block: "
            f"{first_line(error)}. Use a model that is a plain stack of transformer blocks."
        ) from error


def _equal(a: Any, b: Any, depth: int = 0) -> bool:
    """Arguments are (args, kwargs). A dictionary or an object below that level carries state."""
    if isinstance(a, torch.Tensor):
        return torch.equal(a, b)
    if isinstance(a, dict) and depth == 1:
        return a.keys() == b.keys() and all(_equal(a[key], b[key], 2) for key in a)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(_equal(x, y, depth + 1) for x, y in zip(a, b, strict=True))
    return isinstance(a, bool | int | float | str | None) and a == b
