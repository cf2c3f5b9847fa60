"""A matrix of integers, and the steps that every way of rounding shares: choosing scales, and the nearest level."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorbit.compress.superblocks import scale_steps, storable_scales
from tensorbit.number_formats import NumberFormat

CHUNK = 1 << 18  # weights whose scales are tried at once, within the cache
HALF_STEPS = 256  # between 0 and either end of int8


@dataclass(frozen=True)
class Quantized:
    """weights = levels * scales * factors"""

    number_format: NumberFormat
    levels: Tensor  # int8 [rows, columns]
    scales: Tensor  # bf16 [rows, groups]
    factors: Tensor  # bf16 [columns]

    def weights(self) -> Tensor:
        scales = per_column(self.scales.float(), self.number_format.group_size, self.levels.shape[1])
        return self.levels.float() * scales * self.factors.float() + 0.0  # adding 0 turns -0 into 0

    def split(self, rows: list[int]) -> list["Quantized"]:
        parts = zip(self.levels.split(rows), self.scales.split(rows), strict=True)
        return [replace(self, levels=levels, scales=scales) for levels, scales in parts]

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> "Quantized":
        """`choose` takes, or joins, rows of the levels and of the scales alike."""
        return replace(self, levels=choose(self.levels), scales=choose(self.scales))


def in_groups(values: Tensor, group_size: int) -> Tensor:
    """[..., columns] as [..., groups, group], filled up with zeros."""
    return pad(values, (0, -values.shape[-1] % group_size)).unflatten(-1, (-1, group_size))


def per_column(scales: Tensor, group_size: int, columns: int) -> Tensor:
    """[rows, groups] as [rows, columns]."""
    return scales.repeat_interleave(group_size, 1)[:, :columns]


def nearest_levels_(values: Tensor, number_format: NumberFormat) -> Tensor:
    """The level nearest to each finite value. It may overwrite `values`."""
    if number_format.row_limit:
        return values.round_().clamp_(-number_format.row_limit, number_format.row_limit)
    if number_format.even:
        return values.round_().clamp_(number_format.levels[0], number_format.levels[-1])
    # Levels are integers, so the nearest one changes only at multiples of a half.
    half_steps = values.mul_(2).add_(HALF_STEPS).clamp_(0, 2 * HALF_STEPS - 1).int()
    table = _nearest_by_half_step(number_format.levels, values.device)
    return table.index_select(0, half_steps.flatten()).view(values.shape)


@cache
def _nearest_by_half_step(levels: tuple[int, ...], device: torch.device) -> Tensor:
    middles = [(step + 0.5) / 2 for step in range(-HALF_STEPS, HALF_STEPS)]
    nearest = [min(levels, key=lambda level: abs(level - middle)) for middle in middles]
    return torch.tensor(nearest, dtype=torch.float32, device=device)


def round_to_levels(weights: Tensor, scales: Tensor, number_format: NumberFormat) -> Tensor:
    """The level of each weight. Where the scale is 0, it is 0."""
    inverse_scales = torch.where(scales == 0, 0, 1 / scales)
    return nearest_levels_((weights * inverse_scales).nan_to_num_(), number_format)


def choose_scales(groups: Tensor, importance: Tensor, number_format: NumberFormat) -> Tensor:
    """For [rows, groups, group]: try several scales, refit each by least squares, and keep the least weighted error."""
    if number_format.row_limit:
        return row_scales(groups, number_format)
    rows_at_once = max(1, CHUNK // groups[0].numel())
    return torch.cat([_best_scales(rows, importance, number_format) for rows in groups.split(rows_at_once)])


def row_scales(groups: Tensor, number_format: NumberFormat) -> Tensor:
    """Give all the groups of a row the one scale that puts its largest weight at the format's `row_limit`."""
    largest = groups.abs().amax((1, 2), keepdim=True)
    return (largest / number_format.row_limit).bfloat16().float().expand(-1, groups.shape[1], 1)


def _best_scales(groups: Tensor, importance: Tensor, number_format: NumberFormat) -> Tensor:
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    best = torch.zeros_like(low)
    best_gain = torch.zeros_like(low)  # the fall in error, from a scale of 0
    for excess in number_format.scale_trials:
        levels = round_to_levels(groups, _trial_scales(low, high, excess, number_format), number_format)
        weighted = levels * importance
        overlap = (weighted * groups).sum(-1, keepdim=True)
        energy = (weighted * levels).sum(-1, keepdim=True)
        fitted = (overlap / energy).nan_to_num_(0, 0, 0)
        gain = fitted * overlap
        best = torch.where(gain > best_gain, fitted, best)
        best_gain = torch.maximum(gain, best_gain)
    return best.bfloat16().float()


def _trial_scales(low: Tensor, high: Tensor, excess: float, number_format: NumberFormat) -> Tensor:
    """Scales that put a group's extreme weight `excess` beyond the last level."""
    lowest = number_format.levels[0] - excess
    if number_format.positive_scales:
        return torch.maximum(low / lowest, high / (number_format.levels[-1] + excess))
    return torch.where(-low > high, low, high) / lowest


def round_to_nearest(weights: Tensor, number_format: NumberFormat) -> Quantized:
    """Round without data. Only a part of the matrix is in fp32 at a time."""
    columns = weights.shape[1]
    levels = []
    scales = []
    for rows in weights.split(max(1, 16 * CHUNK // columns)):
        groups = in_groups(rows.float(), number_format.group_size)
        own_scales = choose_scales(groups, groups.new_ones(1), number_format)
        own_scales = storable_scales(own_scales, scale_steps(groups, number_format))
        own_levels = round_to_levels(groups, own_scales, number_format)
        levels.append(own_levels.flatten(1)[:, :columns].to(torch.int8))
        scales.append(own_scales[..., 0].bfloat16())
    factors = weights.new_ones(columns, dtype=torch.bfloat16)
    return Quantized(number_format, torch.cat(levels), torch.cat(scales), factors)
