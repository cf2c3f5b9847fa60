"""Measure what pruning each layer of a block would cost, for `keep_dense`."""

from collections import defaultdict

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress import solvers
from tensorbit.compress.passes import BlockPass, Moments
from tensorbit.compress.sensitivity import gradient_windows, visit_gradients
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern


@torch.no_grad()
def measure_harm(
    streamer: Streamer, block: int, states: Tensor, gradients: Tensor, pattern: Pattern, damping: float | None
) -> dict[str, float]:
    """The second-order rise in loss: the sum over tokens of (gradient . change in output)^2 / 2.

    Each layer is pruned alone on trial: by one OBS sweep, or by magnitude when `damping` is None.
    The result is listed under each layer's first tensor.
    """
    network = streamer.network
    stream = BlockPass(streamer, block, states, remember=False)
    layers = [layer for layer in stream.products if layer.shape[1] % pattern.m == 0]
    moments = {layer: Moments(layer.shape[1], network.device) for layer in layers}
    if damping is not None:
        for window in gradient_windows(streamer):
            stream.visit(slice(window, window + 1), layers, lambda layer, inputs: moments[layer].add(inputs))

    changes = {}
    for layer in layers:
        weight = network.matrix(layer).float()
        seen = moments.pop(layer)
        if damping is None or not seen.tokens:
            trial = kernels.select(weight, pattern)
        else:
            trial = solvers.obs_sweep(solvers.pose(weight, seen.gram(), None, damping), pattern).weights
        changes[layer] = (trial - weight).to(network.precision)
        layer.product = stream.products[layer]

    harm: dict[str, float] = defaultdict(float)

    def add_harm(layer: Layer, inputs: Tensor, gradient: Tensor) -> None:
        if layer in changes:
            by_token = (linear(inputs, changes[layer]) * gradient).sum(1)
            harm[layer.sources[0]] += by_token.square().sum().item() / 2

    visit_gradients(streamer, block, states, gradients, add_harm)
    return harm
