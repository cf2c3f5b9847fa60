"""Prove that an architecture can be streamed, from its config and tensor shapes alone."""

from collections import UserDict

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tensorbit.dtypes import DTYPES, bits
from tensorbit.errors import TensorbitError, first_line
from tensorbit.formats.store import Store
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.streaming import Streamer

INCONSISTENT = "cpmant", "prophetnet"  # which only real weights would show


class PlaceholderStore(Store):
    """Stands in for weights that are not downloaded yet. Untouched zeros take no memory."""

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        array = np.zeros(entry.shape, DTYPES[entry.dtype].numpy)
        if infinity := DTYPES[entry.dtype].infinity:  # small varied numbers, so that tokens differ
            first_values = bits(array.reshape(-1))[: 1 << 16]
            first_values[:] = infinity // 2 - np.arange(len(first_values)) % 251
        return array


def rehearse(network: Network, samples: torch.Tensor) -> None:
    """Refuse a model that cannot run block by block."""
    try:
        _stream(network, samples)
    except Exception as error:
        cause = first_line(error) if type(error) is ValueError else "its blocks do not run apart from each other"
        raise TensorbitError(
            f"{network.label} ({type(network.model).__name__}) cannot be streamed block by block: "
            f"{cause}. Use a model that is a plain stack of transformer blocks."
        ) from error


def _stream(network: Network, samples: torch.Tensor) -> None:
    """Take samples through every block, with zeros for all products. A ValueError gives a known cause."""
    if network.model.config.model_type in INCONSISTENT:
        raise ValueError("transformers itself gives it other logits with a cache than without")
    part_of_tensor: dict[str, int] = {}
    for target, names in network.sources.items():
        part = network.part_of(target)
        for name in names:
            if part_of_tensor.setdefault(name, part) != part:
                raise ValueError("its blocks share weights")
    streamer = Streamer(network, samples)
    with streamer.embeddings():
        calls = streamer.trace(samples)
    hidden = calls[0].hidden
    if not all(_is_plain(leaf) for leaf in tree_leaves([call.arguments for call in calls])):
        raise ValueError("its blocks hand each other more than one hidden state")
    for block, call in enumerate(calls):
        with network.loaded(block, _zeros):
            if streamer.call_with(block, hidden, call.arguments).shape != hidden.shape:
                raise ValueError("a block changes the shape of its input")
    with network.loaded(OUTSIDE, _zeros):
        streamer.head(samples, hidden)


def _zeros(layer: Layer) -> Product:
    return lambda inputs: inputs.new_zeros(len(inputs), layer.shape[0])


def _is_plain(argument: object) -> bool:
    """Return whether an argument is one of the types that carry no state from block to block."""
    return isinstance(argument, torch.Tensor | bool | int | float | str | UserDict | None)
