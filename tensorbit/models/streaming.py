"""Run a model one block at a time over many windows.

The model's own forward pass, with its blocks replaced by stand-ins, yields the embeddings, each block's
arguments (masks, rotary tables) and the head's logits. So no architecture needs code of its own.
"""

import math
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tensorbit.errors import TensorbitError
from tensorbit.models.layers import Layer
from tensorbit.models.network import CPU, OUTSIDE, Network, Product
from tensorbit.progress import track

BATCH_TOKENS = 1024  # activations of this many tokens stay near the cache
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is given beside the hidden states


class BlockCall(NamedTuple):
    hidden: Tensor
    arguments: Arguments


class Stop(Exception):
    """Leaves a forward pass once it has given what is needed."""


UNKNOWN = object()  # stands for whatever else a block returns


def main_output(output: Any) -> Tensor:
    """Return a module's main output, which some give as the first of a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


@contextmanager
def replaced(modules: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Call `forward(index, original, *args, **kwargs)` in place of each module."""
    previous = [module.__dict__.get("forward") for module in modules]
    for index, module in enumerate(modules):
        module.forward = partial(forward, index, module.forward)
    try:
        yield
    finally:
        for module, override in zip(modules, previous, strict=True):
            del module.forward
            if override is not None:
                module.forward = override


class Streamer:
    """A network and the samples that pass through it."""

    def __init__(self, network: Network, inputs: Tensor) -> None:
        self.network = network
        self.inputs = inputs
        self._tuple_length = 0  # of what a block returns, or 0 if that is a bare tensor
        self._arguments: dict[int | tuple[int, int], list[Arguments]] = {}  # of each block, for a batch
        with self.embeddings():
            calls = self._first_trace(inputs[:1])
            self.shape = tuple(calls[0].hidden.shape[1:])  # tokens, width
            self.batches = list(self._batches())
            # Padding masks and embeddings for each block are arguments that differ from sample to sample.
            padded = self.token_mask(slice(1)) is not None
            self._arguments_vary = padded or self._arguments_depend_on(inputs[:1])

    def _batches(self) -> Iterator[slice]:
        start = 0
        while start < len(self.inputs):
            length = self.length(slice(start, start + 1))  # documents come longest first
            stop = min(start + max(1, BATCH_TOKENS // length), len(self.inputs))
            yield slice(start, stop)
            start = stop

    def length(self, rows: slice) -> int:
        """Return the length of the longest of some samples. A block runs on no more tokens than that."""
        real = self.network.modality.token_mask(self.inputs[rows])
        return self.shape[0] if real is None else int(real.sum(1).max())

    def _arguments_depend_on(self, sample: Tensor) -> bool:
        """Return whether the blocks get other arguments for a sample that differs from this one everywhere."""
        different = (sample == 0).to(sample.dtype)
        leaves = tree_leaves([call.arguments for call in self.trace(sample)])
        other_leaves = tree_leaves([call.arguments for call in self.trace(different)])
        pairs = zip(leaves, other_leaves, strict=True)
        return any(isinstance(leaf, Tensor) and not torch.equal(leaf, other) for leaf, other in pairs)

    def embeddings(self) -> AbstractContextManager[None]:
        """Load what lies outside the blocks. A matrix is read only when it is used, which the large head is not."""
        if OUTSIDE in self.network.ready:
            return nullcontext()

        def read_when_used(layer: Layer) -> Product:
            return lambda inputs: self.network.product(layer)(inputs)

        return self.network.loaded(OUTSIDE, read_when_used)

    def token_mask(self, rows: slice) -> Tensor | None:
        """Return a flat mask of the tokens of some samples that are no padding, or None if there is no padding."""
        real = self.network.modality.token_mask(self.inputs[rows])
        if real is None:
            return None
        return real[:, : self.length(rows)].flatten().to(self.network.device)

    def unpadded(self, rows: slice, values: Tensor) -> Tensor:
        """Drop the padding from [tokens, width]. An expert's values, which are not one for each token, all stay."""
        real = self.token_mask(rows)
        return values if real is None or len(real) != len(values) else values[real]

    def _forward(self, inputs: Tensor, stand_in: Callable[..., Any]) -> Any:
        with replaced(self.network.blocks, stand_in), suppress(Stop):
            return self.network.model(**self.network.modality.arguments(inputs.to(self.network.device)))

    def _as_block_output(self, hidden: Tensor) -> Tensor | tuple[object, ...]:
        if not self._tuple_length:
            return hidden
        return (hidden,) + (UNKNOWN,) * (self._tuple_length - 1)

    def trace(self, inputs: Tensor) -> list[BlockCall]:
        """Return what each block is given when every block returns its input."""
        calls: list[BlockCall] = []

        def record(index: int, _forward: Any, *args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop("hidden_states")
            changed_between_blocks = bool(calls) and hidden is not calls[0].hidden
            if index != len(calls) or hidden.ndim != 3 or changed_between_blocks:
                raise ValueError("its blocks do not form one plain chain")
            calls.append(BlockCall(hidden, (args[1:], kwargs)))
            if len(calls) == len(self.network.blocks):
                raise Stop
            return self._as_block_output(hidden)

        self._forward(inputs, record)
        if len(calls) != len(self.network.blocks):
            raise ValueError("it skips some of its blocks")
        return calls

    def _first_trace(self, inputs: Tensor) -> list[BlockCall]:
        """Trace, and learn whether blocks return a tensor or a tuple. Only the model's reaction to each tells."""
        for tuple_length in (0, 2):
            self._tuple_length = tuple_length
            with suppress(ValueError, TypeError, AttributeError):
                return self.trace(inputs)
        self._tuple_length = 3
        return self.trace(inputs)

    def empty_states(self) -> Tensor:
        """Allocate one stream of hidden states, on the GPU if it takes at most an eighth of the free memory there."""
        shape = (len(self.inputs), *self.shape)
        device = self.network.device
        size = torch.float32.itemsize * math.prod(shape)
        if device.type == "cuda" and 8 * size > torch.cuda.mem_get_info(device)[0]:
            device = CPU
        return torch.empty(shape, device=device)

    def embed(self) -> Tensor:
        """Return the states that enter the first block, [windows, tokens, width]."""
        states = self.empty_states()
        with self.embeddings():
            for batch in self.batches:
                states[batch] = self.trace(self.inputs[batch])[0].hidden
        return states

    def call(self, block: int, hidden: Tensor, rows: slice) -> Tensor:
        """Run one loaded block on the states of some samples."""
        key = (rows.start, rows.stop) if self._arguments_vary else len(hidden)
        if key not in self._arguments:
            with self.embeddings(), torch.no_grad():
                calls = self.trace(self.network.modality.trimmed(self.inputs[rows]))
            self._arguments[key] = [call.arguments for call in calls]
        length = self.length(rows)
        output = self.call_with(block, hidden[:, :length], self._arguments[key][block])
        if length == self.shape[0]:
            return output
        return torch.cat([output, hidden[:, length:].to(output.device)], 1)

    def call_with(self, block: int, hidden: Tensor, arguments: Arguments) -> Tensor:
        """Run one loaded block. It gets its own copy of any dictionary, so it can leave nothing there for another."""
        args, kwargs = tree_map(lambda leaf: copy(leaf) if isinstance(leaf, UserDict) else leaf, arguments)
        return main_output(self.network.blocks[block](hidden.to(self.network.device), *args, **kwargs))

    @torch.no_grad()
    def advance(self, block: int, states: Tensor) -> None:
        """Take all the states through one loaded block, in place."""
        for batch in self.batches:
            states[batch] = self.call(block, states[batch], batch)

    def run(self, block: int, states: Tensor) -> None:
        """Load a block as it is stored, and advance the states through it."""
        with self.network.loaded(block):
            self.advance(block, states)
        self.require_finite(block, states)

    def through(self, label: str) -> Tensor:
        """Run every block in turn, and return the last one's output."""
        states = self.embed()
        for block in track(range(len(self.network.blocks)), label):
            self.run(block, states)
        return states

    def require_finite(self, block: int, states: Tensor) -> None:
        if not all(states[batch].sum().isfinite() for batch in self.batches):
            self.network.require_finite(OUTSIDE, block)
            raise TensorbitError(
                f"The activations after {self.network.prefix}.{block} hold NaN or infinity. "
                "Check that the model runs in transformers."
            )

    def logits(self, window: int, final: Tensor) -> Tensor:
        """Return the model's rows of output for one sample, given the last block's. OUTSIDE must be loaded."""
        return self.head(self.inputs[window : window + 1], final[None])

    def head(self, inputs: Tensor, final: Tensor) -> Tensor:
        """Return the model's rows of output for any samples, or any of a window's tokens, given the last block's."""
        inputs = inputs.to(self.network.device)
        return self.network.modality.rows(self.run_outside(inputs, final), inputs)

    def run_outside(self, inputs: Tensor, final: Tensor) -> Any:
        """Return the model's own output, given the last block's, or None if a layer stops the pass."""
        block_output = self._as_block_output(final.to(self.network.device))
        return self._forward(inputs, lambda *_, **__: block_output)
