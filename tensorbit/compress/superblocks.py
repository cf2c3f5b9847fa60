"""Scales of two levels, as llama.cpp's K types have them: each is a whole multiple of its superblock's step.

A container holds them as it holds any scales, in bf16. That is exact, since a step has 3 significant bits, a multiple
has 5, and bf16 has 8.
"""

import torch
from torch import Tensor

from tensorbit.number_formats import LARGEST_MULTIPLE, SUPERBLOCK, NumberFormat

STEP_BITS = 3
FINEST_FP16 = 2.0**-24  # the file's steps are in fp16


def scale_steps(groups: Tensor, number_format: NumberFormat) -> Tensor | None:
    """The step of each scale, as [rows, groups, 1], from weights [rows, groups, group]. None if the scales are free."""
    if not number_format.superblock_bytes:
        return None
    spans_in_superblock = SUPERBLOCK // number_format.group_size
    largest_weights = groups.unflatten(1, (-1, spans_in_superblock)).abs().amax((2, 3))
    largest_scales = largest_weights / abs(number_format.levels[0])
    steps = _rounded_up(largest_scales / LARGEST_MULTIPLE)
    return steps.repeat_interleave(spans_in_superblock, 1)[..., None]


def _rounded_up(steps: Tensor) -> Tensor:
    steps = steps.clamp(min=FINEST_FP16)
    last_bit = torch.exp2(torch.frexp(steps).exponent.float() - STEP_BITS).clamp(min=FINEST_FP16)
    return (steps / last_bit).ceil() * last_bit


def storable_scales(scales: Tensor, steps: Tensor | None) -> Tensor:
    """The nearest scales that a file can hold. Only a scale of 0 becomes 0."""
    if steps is None:
        return scales.bfloat16().float()
    multiples = (scales.abs() / steps).round().clamp(1, LARGEST_MULTIPLE)
    return scales.sign() * multiples * steps
