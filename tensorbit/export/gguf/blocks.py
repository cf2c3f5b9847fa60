"""ggml's blocks of 32 weights: an fp16 scale, and then the codes of the levels."""

import numpy as np
from gguf import GGMLQuantizationType

from tensorbit.number_formats import NumberFormat

BLOCK = 32


def ggml_type(number_format: NumberFormat) -> GGMLQuantizationType:
    return GGMLQuantizationType[number_format.name.upper()]


def pack(levels: np.ndarray, scales: np.ndarray, number_format: NumberFormat) -> np.ndarray:
    """The bytes of each row, from int8 levels [rows, columns] and fp32 scales [rows, blocks]."""
    blocks = levels.reshape(len(levels), -1, BLOCK)
    with np.errstate(over="ignore"):  # the caller's check finds it
        fields = [scales.astype(np.float16)[..., None].view(np.uint8)]
    if number_format.bits == 8:
        fields.append(blocks.view(np.uint8))
    else:
        codes = np.searchsorted(np.array(number_format.levels, np.int8), blocks).astype(np.uint8)
        if number_format.bits == 5:
            fields.append(np.packbits(codes >> 4, axis=2, bitorder="little"))
        first_half, second_half = np.split(codes & 0xF, 2, axis=2)
        fields.append(first_half | second_half << 4)
    return np.concatenate(fields, axis=2).reshape(len(levels), -1)
