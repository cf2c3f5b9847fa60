"""What changing a layer costs: the second-order rise in loss, from a trial and the gradients at its output."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress import solvers
from tensorbit.compress.moments import Moments
from tensorbit.compress.passes import BlockPass
from tensorbit.compress.sensitivity import gradient_windows, visit_gradients
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern


def pruned_on_trial(weight: Tensor, gram: Tensor | None, damping: float, pattern: Pattern) -> Tensor:
    """By one OBS sweep, or by magnitude without the statistics of the inputs."""
    if gram is None:
        return kernels.select(weight, pattern)
    return solvers.obs_sweep(solvers.pose(weight, gram, damping), pattern).weights


def harm_of_changes(
    streamer: Streamer, block: int, states: Tensor, gradients: Tensor, changes: Mapping[Layer, Tensor]
) -> dict[str, float]:
    """Of each change of weights: the sum over tokens of (gradient . change in output)^2 / 2.

    It is listed under each layer's first tensor.
    """
    harm: dict[str, float] = defaultdict(float)

    def add_harm(layer: Layer, inputs: Tensor, gradient: Tensor) -> None:
        if layer in changes:
            by_token = (linear(inputs, changes[layer]) * gradient).sum(1)
            harm[layer.sources[0]] += by_token.square().sum().item() / 2

    visit_gradients(streamer, block, states, gradients, add_harm)
    return harm


@torch.no_grad()
def pruning_harm(
    streamer: Streamer, block: int, states: Tensor, gradients: Tensor, pattern: Pattern, damping: float | None
) -> dict[str, float]:
    """Of each layer alone, for `keep_dense`. If `damping` is None, the trial is by magnitude."""
    network = streamer.network
    stream = BlockPass(streamer, block, states, remember=False)
    layers = [layer for layer in stream.products if layer.shape[1] % pattern.m == 0]
    moments = {layer: Moments(layer.shape[1], network.device, torch.float32) for layer in layers}
    if damping is not None:
        for window in gradient_windows(streamer):
            stream.visit(slice(window, window + 1), layers, lambda layer, inputs: moments[layer].add(inputs))
    changes = {}
    for layer in layers:
        weight = network.matrix(layer).float()
        seen = moments.pop(layer)
        trial = pruned_on_trial(weight, seen.gram() if seen.tokens else None, damping or 0.0, pattern)
        changes[layer] = (trial - weight).to(network.precision)
        layer.product = stream.products[layer]
    return harm_of_changes(streamer, block, states, gradients, changes)
