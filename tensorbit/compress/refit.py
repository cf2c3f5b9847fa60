"""BlockOBS's last step: refit a block's kept weights jointly, against the dense block's output."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tensorbit.compress.passes import token_weights
from tensorbit.compress.sensitivity import gradient_windows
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
    start: dict[Layer, Tensor],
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
    held, train = torch.randperm(len(states), generator=random).tensor_split([max(1, len(states) // HELD_OUT)])
    loss = partial(_loss, streamer, block, states, targets, _metric(streamer, targets, gradient))
    fit = _Fit(start, streamer.network.precision, EPOCHS * len(train))
    best, result = HEAD_START * sum(loss(window).item() for window in held.tolist()), {}
    for _ in range(EPOCHS):
        for window in train[torch.randperm(len(train), generator=random)].tolist():
            fit.step(partial(loss, window))
        now = sum(loss(window).item() for window in held.tolist())
        if now < best:
            best, result = now, fit.weights()
        elif result:
            break
    return result


def _metric(streamer: Streamer, targets: Tensor, gradient: Tensor) -> Tensor:
    device, width = streamer.network.device, targets.shape[-1]
    metric = torch.zeros(width, width, device=device)
    for window, slope in zip(gradient_windows(streamer), gradient, strict=True):
        scaled = slope.to(device) / token_weights(targets[window].to(device))
        columns = (scaled[1:] if streamer.network.modality.causal else scaled).T.contiguous()
        metric += linear(columns, columns)
    metric /= metric.diagonal().mean().clamp(min=1e-30)
    metric.diagonal().add_(METRIC_DAMPING)
    return metric.to(streamer.network.precision)


def _loss(streamer: Streamer, block: int, states: Tensor, targets: Tensor, metric: Tensor, window: int) -> Tensor:
    target, rows = targets[window].to(metric.device), slice(window, window + 1)
    error = ((streamer.call(block, states[rows], rows)[0] - target) * token_weights(target))[: streamer.length(rows)]
    return (error * linear(error, metric)).sum(-1).mean()


class _Fit:
    """Adam on the kept weights, in units of each row's rms. The layers multiply by its current weights."""

    def __init__(self, start: dict[Layer, Tensor], precision: torch.dtype, steps: int) -> None:
        self.units = {x: w.float().square().mean(1, keepdim=True).sqrt().clamp(min=1e-20) for x, w in start.items()}
        self.latent = {layer: weight.float() / self.units[layer] for layer, weight in start.items()}
        self.masks = {layer: weight != 0 for layer, weight in start.items()}
        self.current = {layer: weight.to(precision, copy=True).requires_grad_() for layer, weight in start.items()}
        for layer, weight in self.current.items():
            layer.product = partial(linear, weight=weight, bias=layer.bias)
        self.adam = torch.optim.Adam(self.latent.values(), betas=(0.9, 0.99), eps=1e-12, fused=True)
        self.rates = (RATE * min(1, (step + 1) / WARM_UP) * (1 - step / steps) for step in range(steps))

    def step(self, loss: Callable[[], Tensor]) -> None:
        with torch.enable_grad():
            value = loss()
            if not value.requires_grad:  # this window reached no pruned expert
                return
            slopes = torch.autograd.grad(value, list(self.current.values()), materialize_grads=True)
        for layer, slope in zip(self.current, slopes, strict=True):
            self.latent[layer].grad = slope.float().mul_(self.masks[layer])
        self.adam.param_groups[0]["lr"] = next(self.rates)
        self.adam.step()
        for layer, weight in self.weights().items():
            self.current[layer].copy_(weight)

    def weights(self) -> dict[Layer, Tensor]:
        return {layer: latent * self.units[layer] for layer, latent in self.latent.items()}
