"""What the optimizer moves, and how that becomes weights which the container can hold exactly."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from tensorbit.compress.levels import Quantized, in_spans, nearest_levels_
from tensorbit.compress.solvers import round_to

ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-12, "weight_decay": 0.0}
ADAM |= {"fused": True, "amsgrad": False, "maximize": False}
SCALE_PACE = 2.0
LEAST_VECTOR = 0.02  # the size taken for a bias or a norm that starts near 0


class Latent:
    """fp32 values, with Adam's moments."""

    def __init__(self, values: Tensor, pace: float = 1.0) -> None:
        self.values, self.pace = values, pace
        self.mean, self.square = torch.zeros_like(values), torch.zeros_like(values)

    def move(self, slope: Tensor, rate: float, step: int) -> None:
        """`step` counts from 0. Values whose slope is always 0 stay as they are."""
        state = [self.values], [slope], [self.mean], [self.square]
        adam(*state, [], [slope.new_tensor(step)], lr=rate * self.pace, **ADAM)


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


class Floats:
    """Rows of 16 or 32 bits, in units of each row's rms. A matrix keeps its zeros."""

    def __init__(self, start: Tensor, dtype: torch.dtype, mask: Tensor | None = None) -> None:
        start, self.dtype, matrix = start.float(), dtype, start.ndim > 1
        self.unit = _rms(start).clamp(min=1e-20 if matrix else LEAST_VECTOR)
        self.kept = start.new_ones(1) if mask is None else mask.to(torch.bfloat16)
        self.latents = [Latent(start / self.unit)]

    def move(self, slope: Tensor, rate: float, step: int) -> None:
        self.latents[0].move((slope * self.kept).float(), rate, step)

    def weights(self) -> Tensor:
        return round_to(self.latents[0].values * self.unit, self.dtype)


class Integers:
    """Rows of integers. The slope passes straight through the rounding, and the scales train too."""

    def __init__(self, start: Quantized, dtype: torch.dtype, mask: Tensor | None) -> None:
        levels, self.dtype, self.number_format = start.levels.float(), dtype, start.number_format
        self.scales, self.factors = start.scales.float(), start.factors
        self.unit = _rms(levels).clamp(min=1)
        self.kept = levels.new_ones(1) if mask is None else mask.to(torch.bfloat16)
        self.signs = self.scales.sign()[..., None]
        self.latents = [Latent(levels / self.unit, self.number_format.level_pace)]
        self.latents.append(Latent(torch.ones_like(self.scales), SCALE_PACE))

    def _levels(self) -> Tensor:
        return nearest_levels_(self.latents[0].values * self.unit, self.number_format)

    def _scales(self) -> Tensor:
        return (self.scales * self.latents[1].values).bfloat16()

    def move(self, slope: Tensor, rate: float, step: int) -> None:
        slope = in_spans((slope * self.kept).float().mul_(self.factors), self.number_format.span).mul_(self.signs)
        self.latents[1].move(torch.linalg.vecdot(slope, in_spans(self._levels(), self.number_format.span)), rate, step)
        self.latents[0].move(slope.flatten(1)[:, : len(self.factors)].contiguous(), rate, step)

    def quantized(self) -> Quantized:
        return Quantized(self.number_format, self._levels().to(torch.int8), self._scales(), self.factors)

    def weights(self) -> Tensor:
        spans = in_spans(self._levels(), self.number_format.span).mul_(self._scales().float()[..., None])
        return round_to(spans.flatten(1)[:, : len(self.factors)].mul_(self.factors), self.dtype)
