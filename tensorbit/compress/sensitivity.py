"""How much the model's loss cares about each direction of each layer's output.

The loss's gradient at every block's output is found once, by a backward pass that streams like the
forward one. From it, a block can later find the gradients at its own layers, with no other block loaded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.compress.strategies import GRADIENT_TOKENS, sampled_window_count
from tensorbit.data.spread import spread
from tensorbit.matmul import add_gram, mirror, transposed
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import ceil_div

METRIC_ROWS = 4096  # a wider layer's rows are cut into independent groups

Visitor = Callable[[Layer, Tensor, Tensor], None]  # is shown a layer, its inputs, and the gradient at its output


def gradient_windows(streamer: Streamer) -> list[int]:
    """The windows whose gradients are kept."""
    return spread(range(len(streamer.inputs)), max(1, GRADIENT_TOKENS // streamer.shape[0]))


def sampled_windows(windows: Tensor) -> list[int]:
    """The calibration windows from which the Fisher information is taken."""
    return spread(range(len(windows)), sampled_window_count(len(windows), windows.shape[1]))


class _Call(NamedTuple):
    layer: Layer
    inputs: Tensor
    output: Tensor


@contextmanager
def _recording(layers: Sequence[Layer]) -> Iterator[list[_Call]]:
    """Lists every call of those of the layers that are loaded."""
    products = {layer: layer.product for layer in layers if layer.product}
    calls: list[_Call] = []

    def record(layer: Layer, inputs: Tensor) -> Tensor:
        calls.append(_Call(layer, inputs.detach(), products[layer](inputs)))
        return calls[-1].output

    for layer in products:
        layer.product = partial(record, layer)
    try:
        with torch.enable_grad():
            yield calls
    finally:
        for layer, product in products.items():
            layer.product = product


def _gradient_at(
    start: Tensor, end: Tensor, at_end: Tensor | None, calls: list[_Call], visitor: Visitor | None
) -> Tensor:
    """On the way, `visitor` is shown the gradient at the output of each call."""
    calls = [call for call in calls if call.output.requires_grad]
    outputs = [call.output for call in calls]
    at_start, *at_outputs = torch.autograd.grad(end, [start, *outputs], at_end, materialize_grads=True)
    if visitor:
        for call, at_output in zip(calls, at_outputs, strict=True):
            visitor(call.layer, call.inputs, at_output)
    return at_start


def loss_gradient(
    streamer: Streamer, window: int, final: Tensor, random: torch.Generator, text_labels: bool, visitor: Visitor | None
) -> Tensor:
    """The gradient of one window's loss at the last block's output. OUTSIDE must be loaded.

    The model's own samples are the labels. With `text_labels`, a language model takes the text's next tokens.
    """
    network = streamer.network
    hidden = final.clone().requires_grad_()
    with _recording(network.layers(OUTSIDE) if visitor and network.modality.causal else []) as calls:
        rows = streamer.logits(window, hidden)
        if text_labels and network.modality.causal:
            loss = functional.cross_entropy(rows[:-1], streamer.inputs[window, 1:].to(rows.device), reduction="sum")
        else:
            loss = network.modality.sampled_loss(rows, random)
    return _gradient_at(hidden, loss, None, calls, visitor)


def backward(
    streamer: Streamer, block: int, window: int, hidden: Tensor, gradient: Tensor, visitor: Visitor | None = None
) -> Tensor:
    """Take one window's gradient from a loaded block's output to its input."""
    device = streamer.network.device
    start = hidden.to(device, torch.float32)[None].clone().requires_grad_()
    with _recording(streamer.network.layers(block) if visitor else []) as calls:
        end = streamer.call(block, start, slice(window, window + 1))
    at_start = _gradient_at(start, end, gradient.to(device, torch.float32)[None], calls, visitor)
    return at_start[0]


def visit_gradients(streamer: Streamer, block: int, states: Tensor, gradients: Tensor, visitor: Visitor) -> None:
    for window, gradient in zip(gradient_windows(streamer), gradients, strict=True):
        backward(streamer, block, window, states[window], gradient, visitor)


@dataclass
class Sensitivity:
    """The gradients G at a layer's output, split into a part for the directions and one for the tokens.

    Each part takes the square root of a token's size: giving it all to either loses more on held-out text.
    """

    lower: list[Tensor]  # the lower triangle of G'G / |G|, for each group of rows
    sizes: list[Tensor] = field(default_factory=list)  # |G| of each token, for each window

    def metrics(self) -> list[Tensor]:
        return [mirror(matrix) for matrix in self.lower]


def measure_sensitivity(streamer: Streamer, block: int, states: Tensor, gradients: Tensor) -> dict[Layer, Sensitivity]:
    network = streamer.network
    sensitivities: dict[Layer, Sensitivity] = {}

    def add(layer: Layer, _inputs: Tensor, gradient: Tensor) -> None:
        outputs = gradient.shape[1]
        groups = gradient.split(ceil_div(outputs, ceil_div(outputs, METRIC_ROWS)), 1)
        if layer not in sensitivities:
            sensitivities[layer] = Sensitivity([group.new_zeros(group.shape[1], group.shape[1]) for group in groups])
        sizes = gradient.norm(dim=1, keepdim=True).clamp(min=1e-20)
        sensitivities[layer].sizes.append(sizes)
        # The first token's gradient, like its activations, would outweigh the rest of a text.
        first_token = 1 if network.modality.causal and not layer.routed else 0
        for lower, group in zip(sensitivities[layer].lower, groups, strict=True):
            directions = (group * sizes.rsqrt())[first_token:]
            add_gram(lower, transposed(directions.to(network.precision)))

    visit_gradients(streamer, block, states, gradients, add)
    return sensitivities


def token_emphasis(streamer: Streamer, sensitivities: Sequence[Sensitivity]) -> Tensor | None:
    """[windows, tokens, 1], for layers that share an input. None unless each layer saw every token once.

    A window without gradients gets each position's mean.
    """
    windows = gradient_windows(streamer)
    lengths = [streamer.length(slice(window, window + 1)) for window in windows]
    by_layer = []
    for sensitivity in sensitivities:
        if [len(sizes) for sizes in sensitivity.sizes] != lengths:
            return None
        padded = [functional.pad(sizes, (0, 0, 0, streamer.shape[0] - len(sizes))) for sizes in sensitivity.sizes]
        by_layer.append(torch.stack(padded))
    stacked = torch.stack(by_layer)  # [layers, windows, tokens, 1]
    sizes = (stacked / stacked.mean((1, 2, 3), keepdim=True)).square().mean(0).sqrt()

    real = streamer.network.modality.token_mask(streamer.inputs[windows])
    if real is None:
        means = sizes.mean(0)
    else:
        counts = real.sum(0).clamp(min=1)[:, None]
        means = sizes.sum(0) / counts.to(sizes.device)
    emphasis = means.repeat(len(streamer.inputs), 1, 1)
    emphasis[torch.tensor(windows, device=sizes.device)] = sizes
    return emphasis.sqrt()
