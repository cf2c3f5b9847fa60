"""Give a matrix of an earlier release its superblocks back. Its container holds each scale as a float."""

from dataclasses import replace

import numpy as np

from tensorbit.quantized import Quantized
from tensorbit.scale_schemes import SUPERBLOCK

FP32_BITS = 24  # that are significant


def with_superblocks(flat: Quantized) -> Quantized:
    """Its scales are still whole multiples of one step, which is their greatest common divisor."""
    scales = flat.scales.reshape(len(flat.scales), -1, SUPERBLOCK // flat.number_format.group_size)
    _, exponents = np.frexp(np.abs(scales).max(2, keepdims=True))
    last_bit = np.ldexp(1.0, exponents - FP32_BITS)
    divisors = np.gcd.reduce((scales / last_bit).astype(np.int64), axis=2, keepdims=True)
    return replace(flat, steps=(divisors * last_bit).astype(np.float32))
