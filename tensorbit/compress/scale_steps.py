"""Which scales the solver may choose: the whole multiples of a step, which follows from the format and the target."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorbit.number_formats import NumberFormat
from tensorbit.rounding_sweep import Grid
from tensorbit.scale_schemes import FINEST_FP16, RowScale, SuperblockScales

LARGEST_FP16 = torch.finfo(torch.float16).max
HEADROOM = 1.07  # for the largest scale of a superblock, whose weights still move while it is rounded


@dataclass(frozen=True)
class ScaleLimits:
    """What the target's file does to the scales of a matrix."""

    in_fp16: bool = False  # whether it holds them in fp16, which has no very small numbers
    gains: Tensor | None = None  # [rows]: the next layer's factors, which the file folds into these rows
    row_peaks: Tensor | None = None  # [rows]: the largest weights, for a format with one scale a row

    def of_rows(self, rows: slice | Tensor) -> "ScaleLimits":
        return self if self.gains is None else replace(self, gains=self.gains[rows])

    def filled_up(self, rows: int) -> "ScaleLimits":
        if self.gains is None:
            return self
        return replace(self, gains=pad(self.gains, (0, rows - len(self.gains)), value=1.0))


def grid_of(number_format: NumberFormat) -> Grid:
    scheme = number_format.scales
    largest_multiple = 0
    if isinstance(scheme, SuperblockScales):
        largest_multiple = scheme.largest_multiple
    elif isinstance(scheme, RowScale):
        largest_multiple = 1
    return Grid(number_format.group_size, largest_multiple, int(scheme.positive), int(scheme.has_offsets))


def scale_steps(values: Tensor, number_format: NumberFormat, limits: ScaleLimits) -> Tensor:
    """[2, rows]: the steps of the scales and of the offsets, for a chunk of `values` [columns, rows]."""
    scheme = number_format.scales
    gains = 1.0 if limits.gains is None else limits.gains
    steps = values.new_zeros(2, values.shape[1])
    if isinstance(scheme, SuperblockScales):
        in_file = HEADROOM * _largest_numbers(values, number_format) * gains / scheme.largest_multiple
        steps[:] = in_file.clamp(FINEST_FP16, LARGEST_FP16).half().float() / gains
    elif isinstance(scheme, RowScale):
        assert limits.row_peaks is not None
        steps[0] = (limits.row_peaks / scheme.limit).bfloat16()
    elif limits.in_fp16:
        steps[:] = FINEST_FP16 / gains
    return steps


def _largest_numbers(values: Tensor, number_format: NumberFormat) -> Tensor:
    """About the largest scale, and any offset, that a group of each row's superblock needs."""
    groups = values.view(-1, number_format.group_size, values.shape[1])
    low = groups.amin(1).clamp(max=0)
    high = groups.amax(1).clamp(min=0)
    if number_format.scales.has_offsets:
        return torch.stack([(high - low).amax(0) / number_format.levels[-1], -low.amin(0)])
    return torch.maximum(-low, high).amax(0) / -number_format.levels[0]
