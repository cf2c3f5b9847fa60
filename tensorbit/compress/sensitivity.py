"""How much the model's loss cares about each direction of each layer's output.

The loss's gradient at every block's output is found once, by a backward pass that streams like the
forward one. From it, a block can later find the gradients at its own layers, with no other block loaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.compress.strategies import GRADIENT_TOKENS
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


def loss_gradient(streamer: Streamer, final: Tensor, seed: int, text_labels: bool = True) -> Tensor:
    """The gradient of the loss at the last block's output.

    The model's own samples are the labels. With `text_labels`, a language model takes the text's next tokens.
    """
    modality = streamer.network.modality
    random = torch.Generator().manual_seed(seed)
    gradient = torch.empty_like(final)
    with streamer.network.loaded(OUTSIDE), torch.enable_grad():
        for index, window in enumerate(streamer.inputs):
            hidden = final[index].clone().requires_grad_()
            rows = streamer.logits(index, hidden)
            if text_labels and modality.causal:
                loss = functional.cross_entropy(rows[:-1], window[1:].to(rows.device), reduction="sum")
            else:
                loss = modality.sampled_loss(rows, random)
            gradient[index] = torch.autograd.grad(loss, hidden)[0]
    return gradient


class Backward(NamedTuple):
    gradient: Tensor  # at the block's input
    output: Tensor


def backward(
    streamer: Streamer, block: int, window: int, hidden: Tensor, gradient: Tensor, visitor: Visitor | None = None
) -> Backward:
    """Take one window's gradient from a loaded block's output to its input."""
    device = streamer.network.device
    products = {layer: layer.product for layer in streamer.network.layers(block) if layer.product}
    calls: list[tuple[Layer, Tensor]] = []
    outputs: list[Tensor] = []

    def record(layer: Layer, inputs: Tensor) -> Tensor:
        output = products[layer](inputs)
        if visitor:
            calls.append((layer, inputs.detach()))
            outputs.append(output)
        return output

    start = hidden.to(device, torch.float32)[None].clone().requires_grad_()
    with torch.enable_grad():
        for layer in products:
            layer.product = partial(record, layer)
        end = streamer.call(block, start, slice(window, window + 1))
        at_end = gradient.to(device, torch.float32)[None]
        at_start, *at_outputs = torch.autograd.grad(end, [start, *outputs], at_end, materialize_grads=True)
    for layer, product in products.items():
        layer.product = product
    if visitor:
        for (layer, inputs), at_output in zip(calls, at_outputs, strict=True):
            visitor(layer, inputs, at_output)
    return Backward(at_start[0], end[0].detach())


def visit_gradients(
    streamer: Streamer, block: int, states: Tensor, gradients: Tensor, visitor: Visitor, advance: bool = False
) -> None:
    """`advance` also takes the states of those windows through the block."""
    for window, gradient in zip(gradient_windows(streamer), gradients, strict=True):
        output = backward(streamer, block, window, states[window], gradient, visitor).output
        if advance:
            states[window] = output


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
