"""What the optimizer moves, and how that becomes weights which the container can hold exactly."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim.adam import adam

from tensorbit.compress.solvers import round_to
from tensorbit.quantized import Quantized

SCALE_RATE_FACTOR = 2.0
HALF_STEPS = 256  # between 0 and either end of int8
MIN_MATRIX_RMS = 1e-20
MIN_VECTOR_RMS = 0.02  # the size taken for a bias or a norm that starts near 0


class MasterValues:
    """The fp32 values that Adam moves, and its moments. Their learning rate is `rate_factor` times the run's."""

    def __init__(self, values: Tensor, rate_factor: float = 1.0) -> None:
        self.values = values
        self.rate_factor = rate_factor
        self.first_moment = torch.zeros_like(values)
        self.second_moment = torch.zeros_like(values)

    def update(self, gradient: Tensor, rate: float, step: int) -> None:
        """Take Adam's step, counted from 0. A value whose gradient is always 0 stays as it is."""
        adam(
            params=[self.values],
            grads=[gradient],
            exp_avgs=[self.first_moment],
            exp_avg_sqs=[self.second_moment],
            max_exp_avg_sqs=[],
            state_steps=[gradient.new_tensor(step)],
            lr=rate * self.rate_factor,
            beta1=0.9,
            beta2=0.99,
            eps=1e-12,
            weight_decay=0.0,
            fused=True,
            amsgrad=False,
            maximize=False,
        )


def _row_rms(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


def _as_factor(mask: Tensor | None) -> Tensor | None:
    """Convert a mask to ones and zeros in bf16, which widens no gradient that it multiplies."""
    return None if mask is None else mask.to(torch.bfloat16)


def _masked(gradient: Tensor, mask: Tensor | None) -> Tensor:
    """Return a copy of the gradient in fp32, with 0 for every pruned weight."""
    if mask is None:
        return gradient.to(torch.float32, copy=True)
    return (gradient * mask).float()


class FloatWeights:
    """Rows of 16 or 32 bits, trained in units of each row's rms. Pruned weights stay 0."""

    def __init__(self, start: Tensor, dtype: torch.dtype, mask: Tensor | None = None) -> None:
        start = start.float()
        self.dtype = dtype
        self.mask = _as_factor(mask)
        self.row_rms = _row_rms(start).clamp(min=MIN_MATRIX_RMS if start.ndim > 1 else MIN_VECTOR_RMS)
        self.master = MasterValues(start / self.row_rms)
        self.masters = [self.master]

    def update(self, gradient: Tensor, rate: float, step: int) -> None:
        self.master.update(_masked(gradient, self.mask), rate, step)

    def as_stored(self) -> Tensor:
        return round_to(self.master.values * self.row_rms, self.dtype)


def _nearest_levels_(values: Tensor, levels: tuple[int, ...]) -> Tensor:
    """The level nearest to each finite value. It may overwrite `values`."""
    if levels[-1] - levels[0] < len(levels):  # no integer between them is missing
        return values.round_().clamp_(levels[0], levels[-1])
    # Levels are integers, so the nearest one changes only at multiples of a half.
    half_steps = values.mul_(2).add_(HALF_STEPS).clamp_(0, 2 * HALF_STEPS - 1).int()
    return _nearest_by_half_step(levels, values.device).index_select(0, half_steps.flatten()).view(values.shape)


@cache
def _nearest_by_half_step(levels: tuple[int, ...], device: torch.device) -> Tensor:
    middles = [(step + 0.5) / 2 for step in range(-HALF_STEPS, HALF_STEPS)]
    nearest = [min(levels, key=lambda level: abs(level - middle)) for middle in middles]
    return torch.tensor(nearest, dtype=torch.float32, device=device)


class IntegerWeights:
    """Rows of integer levels, whose gradient passes straight through the rounding. Their scales train too."""

    def __init__(self, start: Quantized, dtype: torch.dtype, mask: Tensor | None, device: torch.device) -> None:
        levels = torch.tensor(start.levels, device=device).float()
        self.start = replace(start, levels=start.levels[:0].copy())  # for all that training leaves as it is
        self.dtype = dtype
        self.mask = _as_factor(mask)
        self.number_format = start.number_format
        self.factors = torch.tensor(start.factors, device=device)
        self.offsets = None if start.offsets is None else torch.tensor(start.offsets, device=device)[..., None]
        self.start_scales = torch.tensor(start.scales, device=device)
        self.scale_signs = self.start_scales.sign()[..., None]
        self.row_rms = _row_rms(levels).clamp(min=1)
        self.master_levels = MasterValues(levels / self.row_rms, self.number_format.level_pace)
        self.scale_ratios = MasterValues(torch.ones_like(self.start_scales), SCALE_RATE_FACTOR)  # to the start's
        self.masters = [self.master_levels, self.scale_ratios]

    def update(self, gradient: Tensor, rate: float, step: int) -> None:
        # Adam ignores a gradient's size, so of each scale only its sign matters.
        by_level = self._in_groups(_masked(gradient, self.mask).mul_(self.factors)).mul_(self.scale_signs)
        by_scale = torch.linalg.vecdot(by_level, self._in_groups(self._levels()))
        self.scale_ratios.update(by_scale, rate, step)
        self.master_levels.update(self._in_rows(by_level).contiguous(), rate, step)

    def quantized(self) -> Quantized:
        levels = self._levels().to(torch.int8)
        return replace(self.start, levels=levels.cpu().numpy(), scales=self._scales().cpu().numpy())

    def as_stored(self) -> Tensor:
        groups = self._in_groups(self._levels()).mul_(self._scales()[..., None])
        if self.offsets is not None:
            groups -= self.offsets
        return round_to(self._in_rows(groups).mul_(self.factors), self.dtype)

    def _levels(self) -> Tensor:
        return _nearest_levels_(self.master_levels.values * self.row_rms, self.number_format.usable_levels)

    def _scales(self) -> Tensor:
        if self.number_format.is_decoded:  # they must stay those that the target's file can hold
            return self.start_scales
        return (self.start_scales * self.scale_ratios.values).bfloat16().float()

    def _in_groups(self, rows: Tensor) -> Tensor:
        """[rows, columns] as [rows, groups, group size], filled up with zeros."""
        size = self.number_format.group_size
        return pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))

    def _in_rows(self, groups: Tensor) -> Tensor:
        """Undo `_in_spans`."""
        return groups.flatten(1)[:, : len(self.factors)]
