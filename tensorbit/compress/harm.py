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
    streamer: Streamer, block: int, states: Tensor, gradient: Tensor, pattern: Pattern, damping: float | None
) -> dict[str, float]:
    """The second-order rise in loss, sum over tokens of (gradient . change in output)^2 / 2, by first source.

    Each layer is pruned alone on trial: by one OBS sweep, or by magnitude when `damping` is None.
    """
    network = streamer.network
    products = {layer: layer.product for layer in network.layers(block) if layer.product}
    moments = {x: Moments(x.shape[1], network.device) for x in products if x.shape[1] % pattern.m == 0}
    stream = BlockPass(streamer, block, states, products)
    stream.remember = False
    for window in gradient_windows(streamer) if damping is not None else []:
        stream.visit(slice(window, window + 1), list(moments), lambda layer, inputs: moments[layer].add(inputs))
    changes = {}
    for layer in list(moments):
        weight, seen = network.matrix(layer).float(), moments.pop(layer)
        if damping is None or not seen.tokens:
            trial = kernels.select(weight, pattern)
        else:
            trial = solvers.obs_sweep(solvers.pose(weight, seen.gram(), None, damping), pattern)
        changes[layer], layer.product = (trial - weight).to(network.precision), products[layer]
    harm: dict[str, float] = defaultdict(float)

    def look(layer: Layer, inputs: Tensor, slope: Tensor) -> None:
        if layer in changes:
            harm[layer.sources[0]] += (linear(inputs, changes[layer]) * slope).sum(1).square().sum().item() / 2

    visit_gradients(streamer, block, states, gradient, look)
    return harm
