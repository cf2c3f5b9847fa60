"""Partial passes over a block, which gather what the solver needs for one step."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tensorbit.compress.steps import Additions, Step, same
from tensorbit.machine import free_memory
from tensorbit.matmul import add_gram, linear, mirror, tf32, transposed
from tensorbit.models.layers import Layer
from tensorbit.models.network import CPU, Product
from tensorbit.models.streaming import Stop, Streamer, first, replaced

MEMO_BYTES = 2 << 30  # on the CPU; for an eager pass


@dataclass
class Seen:
    """What one batch gave a step's layer."""

    inputs: Tensor | None = None
    output: Tensor | None = None
    residual: Tensor | None = None  # what the output is added to


class Moments:
    """X'X and Y'X, summed over batches."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.lower = torch.zeros(width, width, device=device)
        self.cross: Tensor | None = None
        self.tokens = 0

    @tf32()
    def add(self, inputs: Tensor, targets: Tensor | None = None) -> None:
        columns = transposed(inputs)
        add_gram(self.lower, columns)
        self.tokens += len(inputs)
        if targets is not None:
            product = linear(transposed(targets), columns)
            self.cross = product if self.cross is None else self.cross.add_(product)

    def gram(self) -> Tensor:
        return mirror(self.lower)


class BlockPass:
    """One stream of hidden states at a block's input, with the products that it meets there.

    A child of the block whose layers are all settled runs once per batch: its output is remembered.
    With room to be `eager`, so does one whose last layer is being solved, since that layer's inputs are kept too.
    """

    def __init__(self, streamer: Streamer, block: int, states: Tensor, products: dict[Layer, Product]) -> None:
        self.streamer, self.block, self.states, self.products = streamer, block, states, products
        self.unsettled: set[Layer] = set()
        self.memo: dict[tuple[int, nn.Module], Any] = {}
        self.waiting: list[Seen] = []
        network = streamer.network
        self.children = {
            module: inside
            for name, module in network.blocks[block].named_children()
            if (inside := {x for x in products if x.name.startswith(f"{network.prefix}.{block}.{name}.")})
        }
        widest = max((layer.shape[1] for layer in products), default=0)
        wanted = 4 * states.shape[0] * states.shape[1] * (widest + 4 * states.shape[2])
        self.eager = wanted < _spare_bytes(network.device)
        self.place = network.device if self.eager or states.nbytes < _spare_bytes(network.device) else CPU
        self.remember = self.eager or self.place.type != "cpu" or states.nbytes < free_memory() / 4

    def run(self, batch: slice, overrides: dict[Layer, Product], closing: Step | None = None) -> Tensor:
        """The block's output, unless an override stops the pass."""
        for layer, product in self.products.items():
            layer.product = overrides.get(layer, product)
        children = list(self.children)

        def child(index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            module = children[index]
            if (batch.start, module) in self.memo and not self.children[module] & overrides.keys():
                return _moved(self.memo[batch.start, module], self.streamer.network.device)
            output = forward(*args, **kwargs)
            open_layers = self.children[module] & self.unsettled
            if self.eager and closing and closing.closes is module:
                open_layers -= {closing.layers[0]}
            narrow = self.eager or first(output).shape[-1] == self.states.shape[-1]
            if self.remember and narrow and not open_layers and (overrides or closing):
                self.memo[batch.start, module] = _moved(output, self.place)
            return output

        with replaced(children, child):
            return self.streamer.call(self.block, self.states[batch], batch)

    def observe(self, batch: slice, step: Step, finish: bool = False) -> Seen:
        """Run up to a step's layer, and on to the sum that takes its output.

        An unsettled layer gives zeros, which `settle` fills in. `finish` runs on and advances the states.
        """
        layer, seen = step.layers[0], Seen()
        pending = layer in self.unsettled

        def tap(inputs: Tensor) -> Tensor:
            seen.inputs = inputs
            if not (step.writes or finish):
                raise Stop
            seen.output = inputs.new_zeros(len(inputs), layer.shape[0]) if pending else self.products[layer](inputs)
            return seen.output

        def watch(operand: Tensor, other: Tensor) -> None:
            if seen.residual is None and same(operand, seen.output):
                seen.residual = other.reshape(-1, layer.shape[0])
                if not finish:
                    raise Stop
                seen.residual, seen.output = (seen.residual.clone(), operand.reshape(-1, layer.shape[0]).clone())

        with suppress(Stop), Additions(watch) if step.writes else nullcontext():
            self.states[batch] = self.run(batch, {layer: tap}, step if pending and step.writes else None)
        if finish:
            self._forget(batch)
        elif pending and (batch.start, step.closes) in self.memo:
            self.waiting.append(Seen(seen.inputs, seen.output))
        return seen

    def settle(self, step: Step, products: dict[Layer, Product]) -> None:
        """Adopt a step's solved layers."""
        self.products.update(products)
        self.unsettled -= set(step.layers)
        while self.waiting:
            seen = self.waiting.pop()
            assert seen.inputs is not None and seen.output is not None
            seen.output.copy_(self.products[step.layers[0]](seen.inputs))

    def visit(self, batch: slice, layers: list[Layer], look: Callable[[Layer, Tensor], None]) -> None:
        """Run the whole block, showing `look` whatever reaches the given layers."""

        def tap(layer: Layer) -> Product:
            def product(inputs: Tensor) -> Tensor:
                look(layer, self.streamer.unpadded(batch, inputs))
                return self.products[layer](inputs)

            return product

        self.run(batch, {layer: tap(layer) for layer in layers})

    def advance(self) -> None:
        for batch in self.streamer.batches:
            self.states[batch] = self.run(batch, {})
            self._forget(batch)

    def _forget(self, batch: slice) -> None:
        for module in self.children:
            self.memo.pop((batch.start, module), None)


def _moved(output: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), output)


def _spare_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] / 8
    return min(MEMO_BYTES, free_memory() / 4)


def gather(
    step: Step, pruned: BlockPass, dense: BlockPass, weight: Tensor, finish: bool, emphasis: Tensor | None
) -> Moments:
    """Inputs X from the pruned stream, and targets Y from the dense one.

    A layer that writes into the residual stream aims at the dense residual, so it also repairs drift.
    Its tokens are weighted by 1 / mean(residual^2), or the huge first one would outweigh the rest.
    `emphasis` scales each token by its gradient, which holds the square root of that weight already.
    """
    layer = step.layers[0]
    moments = Moments(layer.shape[1], weight.device)
    for batch in pruned.streamer.batches:
        ours, theirs = pruned.observe(batch, step), dense.observe(batch, step, finish)
        assert ours.inputs is not None and theirs.inputs is not None
        share = None if emphasis is None else emphasis[batch, : pruned.streamer.length(batch)].reshape(-1, 1)
        real = partial(pruned.streamer.unpadded, batch)
        if not step.writes:
            moments.add(*(real(x if share is None else x * share) for x in (ours.inputs, theirs.inputs)))
            continue
        assert ours.residual is not None and theirs.residual is not None and theirs.output is not None
        goal = theirs.residual + theirs.output
        share = token_weights(goal) if share is None else share * token_weights(goal).sqrt()
        targets = goal - ours.residual if layer.bias is None else goal - ours.residual - layer.bias
        moments.add(real(ours.inputs * share), real(targets * share))
    if not step.writes:
        assert moments.cross is not None
        moments.cross = linear(weight, moments.cross.T.contiguous())  # Y = X_dense weight'
    return moments


def gather_inputs(step: Step, pruned: BlockPass) -> Moments:
    """Inputs alone, for a layer that aims at its own unpruned output."""
    moments = Moments(step.layers[0].shape[1], pruned.streamer.network.device)
    for batch in pruned.streamer.batches:
        inputs = pruned.observe(batch, step).inputs
        assert inputs is not None
        moments.add(pruned.streamer.unpadded(batch, inputs))
    return moments


def gather_routed(layers: list[Layer], pruned: BlockPass) -> dict[Layer, Moments]:
    """Each expert's own inputs. The two streams route differently, so there is no dense target."""
    moments = {layer: Moments(layer.shape[1], pruned.streamer.network.device) for layer in layers}
    for batch in pruned.streamer.batches:
        pruned.visit(batch, layers, lambda layer, inputs: moments[layer].add(inputs))
    return moments


def token_weights(states: Tensor) -> Tensor:
    return states.square().mean(-1, keepdim=True).clamp(min=1e-20).rsqrt()
