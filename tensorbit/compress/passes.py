"""Partial passes over a block, which gather the statistics that the solver needs for one step."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tensorbit.compress.moments import Moments
from tensorbit.compress.steps import Additions, Step, is_same_view
from tensorbit.machine import free_memory
from tensorbit.models.layers import Layer
from tensorbit.models.network import CPU, Product
from tensorbit.models.streaming import Stop, Streamer, main_output, replaced

MEMO_BYTES = 2 << 30  # that an eager pass may keep, on the CPU


@dataclass
class Observed:
    """What one batch gave a step's layer."""

    inputs: Tensor | None = None
    output: Tensor | None = None
    residual: Tensor | None = None  # what the output is added to


class BlockPass:
    """One stream of hidden states at a loaded block's input, with the products that it meets there.

    A layer is unsettled until it is solved. A child of the block, such as its attention, whose layers are all
    settled runs once for each batch: its output goes into `memo`. With room to be `eager`, so does a child whose
    last layer is being solved, since that layer's inputs are kept too.
    """

    def __init__(self, streamer: Streamer, block: int, states: Tensor, remember: bool = True) -> None:
        network = streamer.network
        self.streamer = streamer
        self.block = block
        self.states = states
        self.products = {layer: layer.product for layer in network.layers(block) if layer.product}
        self.unsettled: set[Layer] = set()
        self.memo: dict[tuple[int, nn.Module], Any] = {}  # by a batch's first window, and the child
        self.waiting: list[Observed] = []  # outputs in the memo that `settle` must fill in
        self.children: dict[nn.Module, set[Layer]] = {}
        for name, child in network.blocks[block].named_children():
            prefix = f"{network.prefix}.{block}.{name}."
            if layers := {layer for layer in self.products if layer.name.startswith(prefix)}:
                self.children[child] = layers

        windows, tokens, width = states.shape
        widest_input = max((layer.shape[1] for layer in self.products), default=0)
        spare = _spare_bytes(network.device)
        token_bytes = network.precision.itemsize * widest_input + 4 * states.itemsize * width
        self.eager = windows * tokens * token_bytes < spare
        self.memo_device = network.device if self.eager or states.nbytes < spare else CPU
        has_room = self.eager or self.memo_device.type != "cpu" or states.nbytes < free_memory() / 4
        self.remember = remember and has_room

    def run(self, batch: slice, overrides: dict[Layer, Product], solving: Step | None = None) -> Tensor:
        """The block's output, unless an override stops the pass. `solving` is a step that waits for its solution."""
        for layer, product in self.products.items():
            layer.product = overrides.get(layer, product)
        children = list(self.children)

        def run_child(index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            child = children[index]
            key = (batch.start, child)
            if key in self.memo and self.children[child].isdisjoint(overrides):
                return _moved(self.memo[key], self.streamer.network.device)
            output = forward(*args, **kwargs)
            runs_again = bool(overrides or solving)
            if runs_again and self._can_remember(child, output, solving):
                self.memo[key] = _moved(output, self.memo_device)
            return output

        with replaced(children, run_child):
            return self.streamer.call(self.block, self.states[batch], batch)

    def _can_remember(self, child: nn.Module, output: Any, solving: Step | None) -> bool:
        unsettled = self.children[child] & self.unsettled
        if self.eager and solving and solving.closes is child:
            unsettled.discard(solving.layers[0])
        fits = self.eager or main_output(output).shape[-1] == self.states.shape[-1]
        return self.remember and fits and not unsettled

    def observe(self, batch: slice, step: Step, finish: bool = False) -> Observed:
        """Run up to a step's layer, and on to the sum that takes its output.

        An unsettled layer gives zeros, which `settle` fills in. `finish` runs on and advances the states.
        """
        layer = step.layers[0]
        outputs = layer.shape[0]
        is_unsettled = layer in self.unsettled
        seen = Observed()

        def tap(inputs: Tensor) -> Tensor:
            seen.inputs = inputs
            if not (step.writes or finish):
                raise Stop
            seen.output = inputs.new_zeros(len(inputs), outputs) if is_unsettled else self.products[layer](inputs)
            return seen.output

        def watch(operand: Tensor, other: Tensor) -> None:
            if seen.residual is not None or not is_same_view(operand, seen.output):
                return
            seen.residual = other.reshape(-1, outputs)
            if not finish:
                raise Stop
            # The rest of the block may change them in place.
            seen.residual = seen.residual.clone()
            seen.output = operand.reshape(-1, outputs).clone()

        watching = Additions(watch) if step.writes else nullcontext()
        solving = step if is_unsettled and step.writes else None
        with suppress(Stop), watching:
            self.states[batch] = self.run(batch, {layer: tap}, solving)
        if finish:
            self._forget(batch)
        elif is_unsettled and (batch.start, step.closes) in self.memo:
            assert seen.inputs is not None
            self.waiting.append(Observed(seen.inputs.to(self.streamer.network.precision), seen.output))
        return seen

    def settle(self, step: Step, products: dict[Layer, Product]) -> None:
        """Adopt a step's solved layers."""
        self.products.update(products)
        self.unsettled -= set(step.layers)
        while self.waiting:
            seen = self.waiting.pop()
            assert seen.inputs is not None and seen.output is not None
            seen.output.copy_(self.products[step.layers[0]](seen.inputs))

    def visit(self, batch: slice, layers: list[Layer], visitor: Callable[[Layer, Tensor], None]) -> Tensor:
        """The block's output. On the way, `visitor` is shown the inputs that reach the given layers."""

        def tap(layer: Layer) -> Product:
            def product(inputs: Tensor) -> Tensor:
                visitor(layer, self.streamer.unpadded(batch, inputs))
                return self.products[layer](inputs)

            return product

        return self.run(batch, {layer: tap(layer) for layer in layers})

    def advance(self) -> None:
        """Take all the states through the block, in place."""
        for batch in self.streamer.batches:
            self.states[batch] = self.run(batch, {})
            self._forget(batch)

    def _forget(self, batch: slice) -> None:
        for child in self.children:
            self.memo.pop((batch.start, child), None)


def _moved(output: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), output)


def _spare_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] / 8
    return min(MEMO_BYTES, free_memory() / 4)


def gather(
    step: Step, compressed: BlockPass, dense: BlockPass, dtype: torch.dtype, finish: bool, emphasis: Tensor | None
) -> Moments:
    """Inputs X from the compressed stream, and targets Y from the dense one.

    Unless the step writes to the residual stream, Y is the dense stream's inputs, which are fewer than its outputs.
    `emphasis` scales each token by its gradient. `finish` also advances the dense stream.
    """
    layer = step.layers[0]
    streamer = compressed.streamer
    moments = Moments(layer.shape[1], streamer.network.device, dtype)
    for batch in streamer.batches:
        seen = compressed.observe(batch, step)
        dense_seen = dense.observe(batch, step, finish)
        assert seen.inputs is not None and dense_seen.inputs is not None
        token_scales = None
        if emphasis is not None:
            token_scales = emphasis[batch, : streamer.length(batch)].reshape(-1, 1)
        if step.writes:
            targets, token_scales = _residual_targets(layer, seen, dense_seen, token_scales)
        else:
            targets = dense_seen.inputs
        inputs = seen.inputs
        if token_scales is not None:
            inputs = inputs * token_scales
            targets = targets * token_scales
        moments.add(streamer.unpadded(batch, inputs), streamer.unpadded(batch, targets))
    return moments


def _residual_targets(layer: Layer, seen: Observed, dense: Observed, emphasis: Tensor | None) -> tuple[Tensor, Tensor]:
    """A layer that writes into the residual stream aims at the dense residual, so it also repairs drift.

    Returns its targets, and a scale for each token: 1 / rms, or the huge first one would outweigh the rest.
    """
    assert seen.residual is not None and dense.residual is not None and dense.output is not None
    goal = dense.residual + dense.output
    targets = goal - seen.residual
    if layer.bias is not None:
        targets = targets - layer.bias
    if emphasis is None:
        return targets, inverse_rms(goal)
    return targets, emphasis * inverse_rms(goal).sqrt()  # a gradient holds the other square root already


def gather_inputs(step: Step, compressed: BlockPass, dtype: torch.dtype) -> Moments:
    """Inputs alone, for a layer that aims at its own uncompressed output."""
    streamer = compressed.streamer
    moments = Moments(step.layers[0].shape[1], streamer.network.device, dtype)
    for batch in streamer.batches:
        inputs = compressed.observe(batch, step).inputs
        assert inputs is not None
        moments.add(streamer.unpadded(batch, inputs))
    return moments


def gather_routed(layers: list[Layer], compressed: BlockPass, dtype: torch.dtype) -> dict[Layer, Moments]:
    """Each expert's own inputs. The two streams route differently, so there is no dense target."""
    moments = {layer: Moments(layer.shape[1], compressed.streamer.network.device, dtype) for layer in layers}
    for batch in compressed.streamer.batches:
        compressed.visit(batch, layers, lambda layer, inputs: moments[layer].add(inputs))
    return moments


def inverse_rms(states: Tensor) -> Tensor:
    """Of each token."""
    return states.square().mean(-1, keepdim=True).clamp(min=1e-20).rsqrt()
