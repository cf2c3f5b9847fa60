"""How much the model's loss cares about each direction of each layer's output.

The loss's gradient at every block's output is found once, by a backward pass that streams like the
forward one. From it, a block can later find the gradients at its own layers, with no other block loaded.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from tensorbit.data.spread import spread
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer
from tensorbit.recipe import GRADIENT_TOKENS

METRIC_ROWS = 4096  # a wider layer's rows are cut into independent groups

Look = Callable[[Layer, Tensor, Tensor], None]


def gradient_windows(streamer: Streamer) -> list[int]:
    return spread(range(len(streamer.inputs)), max(1, GRADIENT_TOKENS // streamer.shape[0]))


def loss_gradient(streamer: Streamer, final: Tensor, seed: int) -> Tensor:
    """The gradient of the log loss at the last block's output. Images get labels from the model itself."""
    random, gradient = torch.Generator().manual_seed(seed), torch.empty_like(final)
    with streamer.network.loaded(OUTSIDE), torch.enable_grad():
        for index, window in enumerate(streamer.inputs):
            hidden = final[index].clone().requires_grad_()
            logits = streamer.logits(index, hidden)
            if streamer.network.vision:
                logits = logits[None]
                labels = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=random)[0]
            else:
                logits, labels = logits[:-1], window[1:]
            loss = torch.nn.functional.cross_entropy(logits, labels.to(logits.device), reduction="sum")
            gradient[index] = torch.autograd.grad(loss, hidden)[0]
    return gradient


def backward(streamer: Streamer, block: int, hidden: Tensor, gradient: Tensor, look: Look | None = None) -> Tensor:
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
        output = streamer.call(block, start)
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
        backward(streamer, block, states[window], slope, look)


def row_groups(rows: int) -> Iterator[slice]:
    size = -(-rows // -(-rows // METRIC_ROWS))
    return (slice(start, start + size) for start in range(0, rows, size))


def output_metrics(streamer: Streamer, block: int, states: Tensor, gradient: Tensor) -> dict[Layer, list[Tensor]]:
    """G'G of the gradients G at each layer's output, for each of its row groups."""
    metrics: dict[Layer, list[Tensor]] = {}

    def look(layer: Layer, _inputs: Tensor, slope: Tensor) -> None:
        # The first token's gradient, like its activations, would outweigh the rest of a text.
        kept = slope if layer.routed or streamer.network.vision else slope[1:]
        columns = kept.T.to(streamer.network.precision).contiguous()
        found = [linear(columns[rows], columns[rows]) for rows in row_groups(len(columns))]
        metrics[layer] = [a.add_(b) for a, b in zip(metrics[layer], found, strict=True)] if layer in metrics else found

    visit_gradients(streamer, block, states, gradient, look)
    return metrics
