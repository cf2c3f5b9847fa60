"""ggml's blocks of weights: their scales, and the codes of their levels."""

from collections.abc import Callable

import numpy as np
from gguf import GGMLQuantizationType, dequantize

from tensorbit.export.conversion import Conversion
from tensorbit.number_formats import NumberFormat
from tensorbit.quantized import Quantized
from tensorbit.scale_schemes import SUPERBLOCK

BLOCK = 32
Fields = list[np.ndarray]  # each is uint8 [blocks, bytes], in the order of ggml's struct


def ggml_type(number_format: NumberFormat) -> GGMLQuantizationType:
    return GGMLQuantizationType[number_format.name.upper()]


def packed_matrix(conversion: Conversion, name: str) -> np.ndarray:
    """The bytes of each row, which the gguf package has read back."""
    kind = ggml_type(conversion.storage[name].number_format)
    pieces = []
    for rows, expected in conversion.rows(name):
        packed = pack(rows)
        with np.errstate(invalid="ignore"):
            conversion.require_same(name, dequantize(packed, kind), expected)
        pieces.append(packed)
    return np.concatenate(pieces)


def pack(rows: Quantized) -> np.ndarray:
    """The bytes of each row."""
    if rows.steps is None:
        fields = _plain_fields(rows)
    else:
        superblocks = rows.levels.size // SUPERBLOCK
        multiples = rows.multiples().reshape(superblocks, -1, rows.steps.shape[2])
        codes = rows.ranks().reshape(superblocks, SUPERBLOCK)
        fields = SUPERBLOCK_FIELDS[rows.number_format.name](codes, multiples, _as_fp16(rows.steps, superblocks))
    return np.concatenate(fields, axis=1).reshape(len(rows.levels), -1)


def _plain_fields(rows: Quantized) -> Fields:
    bits = rows.number_format.bits
    fields = [_as_fp16(rows.scales, rows.scales.size)]
    if bits == 8:
        return [*fields, rows.levels.reshape(-1, BLOCK).view(np.uint8)]
    codes = rows.ranks().reshape(-1, BLOCK)
    if bits == 5:
        fields.append(np.packbits(codes >> 4, axis=1, bitorder="little"))
    return [*fields, _bit_fields(codes & 0xF, width=4, run=16)]


def _q2_k(codes: np.ndarray, multiples: np.ndarray, steps: np.ndarray) -> Fields:
    scales_and_offsets = _bit_fields(multiples.view(np.uint8).reshape(len(codes), -1), width=4, run=1)
    return [scales_and_offsets, _bit_fields(codes, width=2, run=32), steps]


def _q3_k(codes: np.ndarray, multiples: np.ndarray, steps: np.ndarray) -> Fields:
    scales = (multiples[..., 0] + 32).view(np.uint8)
    return [
        _bit_fields(codes >> 2, width=1, run=32),
        _bit_fields(codes & 3, width=2, run=32),
        _bit_fields(scales & 0xF, width=4, run=8),
        _bit_fields(scales >> 4, width=2, run=4),
        steps,
    ]


def _iq4_xs(codes: np.ndarray, multiples: np.ndarray, steps: np.ndarray) -> Fields:
    scales = (multiples[..., 0] + 32).view(np.uint8)
    return [
        steps,
        _bit_fields(scales >> 4, width=2, run=1),
        _bit_fields(scales & 0xF, width=4, run=1),
        _bit_fields(codes, width=4, run=16),
    ]


def _q4_k(codes: np.ndarray, multiples: np.ndarray, steps: np.ndarray) -> Fields:
    return [steps, *_six_bit_pairs(multiples), _bit_fields(codes, width=4, run=32)]


def _q5_k(codes: np.ndarray, multiples: np.ndarray, steps: np.ndarray) -> Fields:
    high_bits = _bit_fields(codes >> 4, width=1, run=32)
    return [steps, *_six_bit_pairs(multiples), high_bits, _bit_fields(codes & 0xF, width=4, run=32)]


def _q6_k(codes: np.ndarray, multiples: np.ndarray, steps: np.ndarray) -> Fields:
    low_bits = _bit_fields(codes & 0xF, width=4, run=64)
    return [low_bits, _bit_fields(codes >> 4, width=2, run=32), multiples[..., 0].view(np.uint8), steps]


# Each takes the codes [superblocks, 256], the multiples [superblocks, groups, numbers], and the steps' bytes.
SUPERBLOCK_FIELDS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], Fields]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ4_XS": _iq4_xs,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


def _six_bit_pairs(multiples: np.ndarray) -> Fields:
    """The first four groups' numbers take 6 bits of a byte each. The top 2 bits hold the high bits of the last four."""
    first, last = np.split(multiples.view(np.uint8), 2, axis=1)
    mixed = first | last >> 4 << 6
    return [mixed[..., 0], mixed[..., 1], last[..., 0] & 0xF | last[..., 1] << 4]


def _as_fp16(values: np.ndarray, blocks: int) -> np.ndarray:
    with np.errstate(over="ignore"):  # the caller's check finds it
        return values.astype(np.float16).reshape(blocks, -1).view(np.uint8)


def _bit_fields(values: np.ndarray, width: int, run: int) -> np.ndarray:
    """Pack values of `width` bits. The first `run` take the lowest bits of as many bytes, and the next those above."""
    runs = values.reshape(len(values), -1, 8 // width, run)
    packed = runs[:, :, 0].copy()
    for index in range(1, 8 // width):
        packed |= runs[:, :, index] * np.uint8(1 << index * width)
    return packed.reshape(len(values), -1)
