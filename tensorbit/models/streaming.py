"""Run a model one block at a time over many windows.

The model's own forward pass, with its blocks replaced by stand-ins, yields the embeddings, each block's
arguments (masks, rotary tables) and the head's logits. So no architecture needs code of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.progress import track

BATCH_TOKENS = 1024  # activations of this many tokens stay near the cache
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Stop(Exception):
    """Leaves a forward pass once it has given what is needed."""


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
    """A network and the windows (or images) that pass through it."""

    def __init__(self, network: Network, inputs: Tensor) -> None:
        self.network, self.inputs = network, inputs
        with self.embeddings():
            self.returns, seen = self._trace_any(inputs[:1])
            self.shape = tuple(seen[0][0].shape[1:])  # tokens, width
            step = max(1, BATCH_TOKENS // self.shape[0])
            self.batches = [slice(start, min(start + step, len(inputs))) for start in range(0, len(inputs), step)]
            sizes = {1} | {batch.stop - batch.start for batch in self.batches}
            self._arguments = {size: [call[1] for call in self.trace(inputs[:size])] for size in sizes}

    def embeddings(self) -> AbstractContextManager[None]:
        """Load the outside, but a matrix only if it is used: the head is large, and is not."""
        return self.network.loaded(OUTSIDE, lambda layer: lambda x: self.network.product(layer)(x))

    def _forward(self, inputs: Tensor, stand_in: Callable[..., Any]) -> Any:
        model, options = self.network.model, {} if self.network.vision else {"use_cache": False}
        with replaced(self.network.blocks, stand_in), suppress(Stop):
            return model(inputs.to(self.network.device), **options)

    def _wrap(self, hidden: Tensor) -> Any:
        return (hidden, *[None] * (self.returns - 1)) if self.returns else hidden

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

    def call(self, block: int, hidden: Tensor) -> Tensor:
        """One loaded block on one batch."""
        args, kwargs = self._arguments[len(hidden)][block]
        return first(self.network.blocks[block](hidden.to(self.network.device), *args, **kwargs))

    @torch.no_grad()
    def advance(self, block: int, states: Tensor) -> None:
        """Take all the states through one loaded block, in place."""
        for batch in self.batches:
            states[batch] = self.call(block, states[batch])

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
        """The head's output for one window, given the last block's. Needs OUTSIDE loaded."""
        return self.head(self.inputs[window : window + 1], final[None])

    def head(self, inputs: Tensor, final: Tensor) -> Tensor:
        """Likewise, for a batch of one with any of a window's tokens."""
        hidden = self._wrap(final.to(self.network.device))
        return self._forward(inputs, lambda *_, **__: hidden).logits.squeeze(0)  # an index would copy its slope
