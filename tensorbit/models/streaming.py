"""Run a model one block at a time over many windows.

The model's own forward pass, with its blocks replaced by stand-ins, yields the embeddings, each block's
arguments (masks, rotary tables) and the head's logits. So no architecture needs code of its own.
"""

from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tensorbit.errors import TensorbitError
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.progress import track

BATCH_TOKENS = 1024  # activations of this many tokens stay near the cache
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Stop(Exception):
    """Leaves a forward pass once it has given what is needed."""


UNKNOWN = object()  # stands for whatever else a block returns


def first(output: Any) -> Tensor:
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
        for module, own in zip(modules, previous, strict=True):
            del module.forward
            if own is not None:
                module.forward = own


class Streamer:
    """A network and the samples that pass through it."""

    def __init__(self, network: Network, inputs: Tensor) -> None:
        self.network, self.inputs = network, inputs
        with self.embeddings():
            self.returns, seen = self._trace_any(inputs[:1])
            self.shape = tuple(seen[0][0].shape[1:])  # tokens, width
            self.batches = list(self._batches())
            # Padding masks and embeddings for each block are arguments that differ from sample to sample.
            self._vary = self.real(slice(1)) is not None or not self._alike(inputs[:1])
        self._arguments: dict[Any, list[Arguments]] = {}

    def _batches(self) -> Iterator[slice]:
        """Documents come longest first, so a batch's first one says how long it is."""
        start = 0
        while start < len(self.inputs):
            stop = min(start + max(1, BATCH_TOKENS // self.length(slice(start, start + 1))), len(self.inputs))
            yield slice(start, stop)
            start = stop

    def length(self, rows: slice) -> int:
        """Of the longest of some samples. A block runs on no more tokens than that."""
        real = self.network.modality.real(self.inputs[rows])
        return self.shape[0] if real is None else int(real.sum(1).max())

    def _alike(self, sample: Tensor) -> bool:
        one, other = ([call[1] for call in self.trace(x)] for x in (sample, (sample == 0).to(sample.dtype)))
        pairs = zip(tree_leaves(one), tree_leaves(other), strict=True)
        return all(torch.equal(a, b) for a, b in pairs if isinstance(a, Tensor))

    def embeddings(self) -> AbstractContextManager[None]:
        """Load the outside, but a matrix only if it is used: the head is large, and is not."""
        if OUTSIDE in self.network.ready:
            return nullcontext()
        return self.network.loaded(OUTSIDE, lambda layer: lambda x: self.network.product(layer)(x))

    def real(self, rows: slice) -> Tensor | None:
        """Which tokens of some samples are no padding, in one row. None if there is no padding."""
        real = self.network.modality.real(self.inputs[rows])
        return None if real is None else real[:, : self.length(rows)].flatten().to(self.network.device)

    def unpadded(self, rows: slice, values: Tensor) -> Tensor:
        """Of [tokens, width]. Values that are not one for each token, as an expert's are, all stay."""
        real = self.real(rows)
        return values if real is None or len(real) != len(values) else values[real]

    def _forward(self, inputs: Tensor, stand_in: Callable[..., Any]) -> Any:
        with replaced(self.network.blocks, stand_in), suppress(Stop):
            return self.network.model(**self.network.modality.arguments(inputs.to(self.network.device)))

    def _wrap(self, hidden: Tensor) -> Any:
        return (hidden, *[UNKNOWN] * (self.returns - 1)) if self.returns else hidden

    def trace(self, inputs: Tensor) -> list[tuple[Tensor, Arguments]]:
        """What each block is given when every block returns its input."""
        seen: list[tuple[Tensor, Arguments]] = []

        def record(index: int, _forward: Any, *args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop("hidden_states")
            if index != len(seen) or hidden.ndim != 3 or (seen and hidden is not seen[0][0]):
                raise ValueError("its blocks do not form one plain chain")
            seen.append((hidden, (args[1:], kwargs)))
            if len(seen) == len(self.network.blocks):
                raise Stop
            return self._wrap(hidden)

        self._forward(inputs, record)
        if len(seen) != len(self.network.blocks):
            raise ValueError("it skips some of its blocks")
        return seen

    def _trace_any(self, inputs: Tensor) -> tuple[int, list[tuple[Tensor, Arguments]]]:
        """Blocks return a tensor, or a tuple that starts with one; only the caller's reaction tells which."""
        for self.returns in (0, 2):
            with suppress(ValueError, TypeError, AttributeError):
                return self.returns, self.trace(inputs)
        self.returns = 3
        return self.returns, self.trace(inputs)

    def empty_states(self) -> Tensor:
        """Room for one stream of hidden states: on the GPU if it leaves most of the card free."""
        shape, device = (len(self.inputs), *self.shape), self.network.device
        if device.type == "cuda" and 32 * shape[0] * shape[1] * shape[2] > torch.cuda.mem_get_info(device)[0]:
            device = torch.device("cpu")
        return torch.empty(shape, device=device)

    def embed(self) -> Tensor:
        """The states that enter the first block, [windows, tokens, width]."""
        states = self.empty_states()
        with self.embeddings():
            for batch in self.batches:
                states[batch] = self.trace(self.inputs[batch])[0][0]
        return states

    def call(self, block: int, hidden: Tensor, rows: slice) -> Tensor:
        """One loaded block on the states of some samples."""
        key = (rows.start, rows.stop) if self._vary else len(hidden)
        if key not in self._arguments:
            with self.embeddings(), torch.no_grad():
                self._arguments[key] = [
                    call[1] for call in self.trace(self.network.modality.trimmed(self.inputs[rows]))
                ]
        length = self.length(rows)
        out = self.call_with(block, hidden[:, :length], self._arguments[key][block])
        return out if length == self.shape[0] else torch.cat([out, hidden[:, length:].to(out.device)], 1)

    def call_with(self, block: int, hidden: Tensor, arguments: Arguments) -> Tensor:
        """A block gets its own copy of any dictionary, so it can leave nothing there for another."""
        args, kwargs = tree_map(lambda x: copy(x) if isinstance(x, UserDict) else x, arguments)
        return first(self.network.blocks[block](hidden.to(self.network.device), *args, **kwargs))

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
        """The last block's output."""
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
        """The model's rows of output for one sample, given the last block's. Needs OUTSIDE loaded."""
        return self.head(self.inputs[window : window + 1], final[None])

    def head(self, inputs: Tensor, final: Tensor) -> Tensor:
        """Likewise, for any samples, or any of a window's tokens."""
        hidden, inputs = self._wrap(final.to(self.network.device)), inputs.to(self.network.device)
        return self.network.modality.rows(self._forward(inputs, lambda *_, **__: hidden), inputs)
