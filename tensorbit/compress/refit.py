"""BlockOBS's last step: refit a block's kept weights jointly, against the dense block's output."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from tensorbit.compress.passes import inverse_rms
from tensorbit.compress.sensitivity import gradient_windows
from tensorbit.compress.solved import Solved
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.streaming import Streamer

EPOCHS = 2
RATE = 0.01  # Adam's, as a share of each row's rms; it falls linearly to 0
WARM_UP = 6  # steps
HELD_OUT = 8  # one window in this many
METRIC_DAMPING = 0.3
# The layers were solved on the held-out windows too, so the starting loss there is too low by some percent.
HEAD_START = 1.1


def refit(
    streamer: Streamer,
    block: int,
    start: Mapping[Layer, Solved],
    states: Tensor,
    targets: Tensor,
    gradient: Tensor,
    seed: int,
) -> dict[Layer, Tensor]:
    """Minimise the sum over tokens of e' G e, where e is the output's error relative to the token's rms.

    Stops when the held-out loss no longer falls, and returns nothing if it never came near the start's.
    """
    if len(states) < 2 or not start:
        return {}
    random = torch.Generator().manual_seed(seed + block)
    shuffled = torch.randperm(len(states), generator=random)
    held_out, training = shuffled.tensor_split([max(1, len(states) // HELD_OUT)])
    loss = partial(_loss, streamer, block, states, targets, _metric(streamer, targets, gradient))
    fit = _Fit(start, streamer.network.precision, EPOCHS * len(training))

    def held_out_loss() -> float:
        return sum(loss(window).item() for window in held_out.tolist())

    best_loss = HEAD_START * held_out_loss()
    best_weights: dict[Layer, Tensor] = {}
    for _ in range(EPOCHS):
        for window in training[torch.randperm(len(training), generator=random)].tolist():
            fit.step(partial(loss, window))
        new_loss = held_out_loss()
        if new_loss < best_loss:
            best_loss = new_loss
            best_weights = fit.weights()
        elif best_weights:
            break
    return best_weights


def _metric(streamer: Streamer, targets: Tensor, gradients: Tensor) -> Tensor:
    """G: the damped covariance of the gradients at the block's output."""
    network = streamer.network
    width = targets.shape[-1]
    metric = torch.zeros(width, width, device=network.device)
    for window, gradient in zip(gradient_windows(streamer), gradients, strict=True):
        scaled = gradient.to(network.device) / inverse_rms(targets[window].to(network.device))
        if network.modality.causal:  # the first token would outweigh the rest
            scaled = scaled[1:]
        columns = scaled.T.contiguous()
        metric += linear(columns, columns)
    metric /= metric.diagonal().mean().clamp(min=1e-30)
    metric.diagonal().add_(METRIC_DAMPING)
    return metric.to(network.precision)


def _loss(streamer: Streamer, block: int, states: Tensor, targets: Tensor, metric: Tensor, window: int) -> Tensor:
    rows = slice(window, window + 1)
    target = targets[window].to(metric.device)
    output = streamer.call(block, states[rows], rows)[0]
    error = ((output - target) * inverse_rms(target))[: streamer.length(rows)]
    return (error * linear(error, metric)).sum(-1).mean()


class _Fit:
    """Adam on the kept weights, in units of each row's rms. The layers multiply by its current weights."""

    def __init__(self, start: Mapping[Layer, Solved], precision: torch.dtype, steps: int) -> None:
        self.masks = {layer: solved.kept() for layer, solved in start.items()}
        self.units: dict[Layer, Tensor] = {}
        self.latent: dict[Layer, Tensor] = {}
        self.current: dict[Layer, Tensor] = {}
        for layer, solved in start.items():
            self.units[layer] = solved.weight.float().square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
            self.latent[layer] = solved.weight.float() / self.units[layer]
            self.current[layer] = solved.weight.to(precision, copy=True).requires_grad_()
            layer.product = partial(linear, weight=self.current[layer], bias=layer.bias)
        self.adam = torch.optim.Adam(self.latent.values(), betas=(0.9, 0.99), eps=1e-12, fused=True)
        self.rates = (RATE * min(1, (step + 1) / WARM_UP) * (1 - step / steps) for step in range(steps))

    def step(self, loss: Callable[[], Tensor]) -> None:
        with torch.enable_grad():
            value = loss()
            if not value.requires_grad:  # this window reached no pruned expert
                return
            gradients = torch.autograd.grad(value, list(self.current.values()), materialize_grads=True)
        for layer, gradient in zip(self.current, gradients, strict=True):
            self.latent[layer].grad = gradient.float().mul_(self.masks[layer])
        self.adam.param_groups[0]["lr"] = next(self.rates)
        self.adam.step()
        for layer, weight in self.weights().items():
            self.current[layer].copy_(weight)

    def weights(self) -> dict[Layer, Tensor]:
        return {layer: latent * self.units[layer] for layer, latent in self.latent.items()}
