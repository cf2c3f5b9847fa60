"""How much the model's loss cares about each direction of each layer's output.

The loss's gradient at every block's output is found once, by a backward pass that streams like the
forward one. From it, a block can later find the gradients at its own layers, with no other block loaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.compress.strategies import GRADIENT_TOKENS
from tensorbit.data.spread import spread
from tensorbit.matmul import add_gram, mirror, transposed
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer

METRIC_ROWS = 4096  # a wider layer's rows are cut into independent groups

Look = Callable[[Layer, Tensor, Tensor], None]


def gradient_windows(streamer: Streamer) -> list[int]:
    return spread(range(len(streamer.inputs)), max(1, GRADIENT_TOKENS // streamer.shape[0]))


def loss_gradient(streamer: Streamer, final: Tensor, seed: int) -> Tensor:
    """The gradient of the loss at the last block's output."""
    random, gradient = torch.Generator().manual_seed(seed), torch.empty_like(final)
    with streamer.network.loaded(OUTSIDE), torch.enable_grad():
        for index, window in enumerate(streamer.inputs):
            hidden = final[index].clone().requires_grad_()
            loss = streamer.network.modality.sampled_loss(streamer.logits(index, hidden), window, random)
            gradient[index] = torch.autograd.grad(loss, hidden)[0]
    return gradient


def backward(
    streamer: Streamer, block: int, window: int, hidden: Tensor, gradient: Tensor, look: Look | None = None
) -> Tensor:
    """One window back through a loaded block. `look` sees each layer's input, and its output's gradient."""
    device = streamer.network.device
    products = {layer: layer.product for layer in streamer.network.layers(block) if layer.product}
    calls: list[tuple[Layer, Tensor, Tensor]] = []

    def record(layer: Layer, inputs: Tensor) -> Tensor:
        calls.append((layer, inputs.detach(), products[layer](inputs)))
        return calls[-1][2]

    start = hidden.to(device, torch.float32)[None].clone().requires_grad_()
    with torch.enable_grad():
        for layer in products:
            layer.product = partial(record, layer)
        output = streamer.call(block, start, slice(window, window + 1))
        wanted = [start, *(call[2] for call in calls if look)]
        found = torch.autograd.grad(output, wanted, gradient.to(device, torch.float32)[None], materialize_grads=True)
    for layer, product in products.items():
        layer.product = product
    for (layer, inputs, _), slope in zip(calls, found[1:], strict=False):
        assert look is not None
        look(layer, inputs, slope)
    return found[0][0]


def visit_gradients(streamer: Streamer, block: int, states: Tensor, gradient: Tensor, look: Look) -> None:
    for window, slope in zip(gradient_windows(streamer), gradient, strict=True):
        backward(streamer, block, window, states[window], slope, look)


def _group_rows(rows: int) -> int:
    return -(-rows // -(-rows // METRIC_ROWS))


@dataclass
class Sensitivity:
    """The gradients G at a layer's output, split into a part for the directions and one for the tokens.

    Each part takes the square root of a token's size: giving it all to either loses more on held-out text.
    """

    lower: list[Tensor]  # the lower triangle of G'G / |G|, for each row group
    sizes: list[Tensor] = field(default_factory=list)  # |G| of each token, for each window

    def metrics(self) -> list[Tensor]:
        return [mirror(matrix) for matrix in self.lower]


def measure_sensitivity(streamer: Streamer, block: int, states: Tensor, gradient: Tensor) -> dict[Layer, Sensitivity]:
    found: dict[Layer, Sensitivity] = {}

    def look(layer: Layer, _inputs: Tensor, slope: Tensor) -> None:
        groups, size = slope.split(_group_rows(slope.shape[1]), 1), slope.norm(dim=1, keepdim=True).clamp(min=1e-20)
        if layer not in found:
            found[layer] = Sensitivity([slope.new_zeros(group.shape[1], group.shape[1]) for group in groups])
        found[layer].sizes.append(size)
        # The first token's gradient, like its activations, would outweigh the rest of a text.
        skip = int(streamer.network.modality.causal and not layer.routed)
        for lower, group in zip(found[layer].lower, groups, strict=True):
            add_gram(lower, transposed((group * size.rsqrt())[skip:].to(streamer.network.precision)))

    visit_gradients(streamer, block, states, gradient, look)
    return found


def token_emphasis(streamer: Streamer, found: Sequence[Sensitivity]) -> Tensor | None:
    """[windows, tokens, 1], for layers that share an input; None unless each saw every token once.

    A window without gradients gets each position's mean.
    """
    windows, tokens = gradient_windows(streamer), streamer.shape[0]
    lengths = [streamer.length(slice(window, window + 1)) for window in windows]
    if any([len(size) for size in one.sizes] != lengths for one in found):
        return None
    sizes = torch.stack(
        [torch.stack([functional.pad(x, (0, 0, 0, tokens - len(x))) for x in one.sizes]) for one in found]
    )
    sizes = (sizes / sizes.mean((1, 2, 3), keepdim=True)).square().mean(0).sqrt()
    means = sizes.mean(0)
    if (real := streamer.network.modality.real(streamer.inputs[windows])) is not None:
        means = sizes.sum(0) / real.sum(0).clamp(min=1)[:, None].to(sizes.device)
    emphasis = means.repeat(len(streamer.inputs), 1, 1)
    emphasis[torch.tensor(windows, device=sizes.device)] = sizes
    return emphasis.sqrt()
