"""ggml's blocks of weights: their scales, and the codes of their levels."""

import numpy as np
from gguf import GGMLQuantizationType

from tensorbit.number_formats import IQ4_XS, Q6_K, SUPERBLOCK, NumberFormat

BLOCK = 32
FP32_BITS = 24  # that are significant


def ggml_type(number_format: NumberFormat) -> GGMLQuantizationType:
    return GGMLQuantizationType[number_format.name.upper()]


def pack(levels: np.ndarray, scales: np.ndarray, number_format: NumberFormat) -> np.ndarray:
    """The bytes of each row, from int8 levels [rows, columns] and fp32 scales [rows, blocks]."""
    if number_format == IQ4_XS:
        fields = _iq4_xs_fields(levels, scales)
    elif number_format == Q6_K:
        fields = _q6_k_fields(levels, scales)
    else:
        fields = _plain_fields(levels, scales, number_format)
    return np.concatenate(fields, axis=1).reshape(len(levels), -1)


def _plain_fields(levels: np.ndarray, scales: np.ndarray, number_format: NumberFormat) -> list[np.ndarray]:
    """Each field is [blocks, bytes]."""
    blocks = levels.reshape(-1, BLOCK)
    fields = [_as_fp16(scales)]
    if number_format.bits == 8:
        return [*fields, blocks.view(np.uint8)]
    codes = _codes(blocks, number_format)
    if number_format.bits == 5:
        fields.append(np.packbits(codes >> 4, axis=1, bitorder="little"))
    return [*fields, _bit_fields(codes & 0xF, width=4, run=16)]


def _iq4_xs_fields(levels: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    """Each field is [superblocks, bytes]."""
    steps, multiples = _steps_and_multiples(scales)
    scale_codes = (multiples + 32).astype(np.uint8)
    codes = _codes(levels.reshape(-1, SUPERBLOCK), IQ4_XS)
    return [
        _as_fp16(steps),
        _bit_fields(scale_codes >> 4, width=2, run=1),
        _bit_fields(scale_codes & 0xF, width=4, run=1),
        _bit_fields(codes, width=4, run=16),
    ]


def _q6_k_fields(levels: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    """Each field is [superblocks, bytes]. The type has a scale for every 16 weights, so each of ours stands twice."""
    steps, multiples = _steps_and_multiples(scales)
    codes = _codes(levels.reshape(-1, SUPERBLOCK), Q6_K)
    return [
        _bit_fields(codes & 0xF, width=4, run=64),
        _bit_fields(codes >> 4, width=2, run=32),
        multiples.astype(np.int8).repeat(2, axis=1).view(np.uint8),
        _as_fp16(steps),
    ]


def _steps_and_multiples(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A superblock's step is the greatest common divisor of its scales."""
    scales = scales.reshape(-1, SUPERBLOCK // BLOCK)
    _, exponents = np.frexp(np.abs(scales).max(1, keepdims=True))
    last_bit = np.ldexp(1.0, exponents - FP32_BITS)
    whole_numbers = (scales / last_bit).astype(np.int64)
    divisors = np.gcd.reduce(whole_numbers, axis=1, keepdims=True)
    return divisors * last_bit, whole_numbers // np.maximum(divisors, 1)


def _codes(levels: np.ndarray, number_format: NumberFormat) -> np.ndarray:
    return np.searchsorted(np.array(number_format.levels, np.int8), levels).astype(np.uint8)


def _as_fp16(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # the caller's check finds it
        return values.astype(np.float16).reshape(-1, 1).view(np.uint8)


def _bit_fields(values: np.ndarray, width: int, run: int) -> np.ndarray:
    """Pack values of `width` bits. The first `run` take the lowest bits of as many bytes, and the next those above."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    runs = values.reshape(len(values), -1, len(shifts), run)
    return np.bitwise_or.reduce(runs << shifts, axis=2).reshape(len(values), -1)
