"""Write a GGUF file whose tensors come one at a time. The library's own way holds all of them in memory."""

import math
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, quant_shape_to_byte_shape


def announce(writer: GGUFWriter, name: str, shape: tuple[int, ...], kind: GGMLQuantizationType) -> None:
    byte_shape = quant_shape_to_byte_shape(shape, kind)
    writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), raw_dtype=kind)


def write_announced(writer: GGUFWriter, file: Path, tensors: Iterable[np.ndarray]) -> None:
    """`tensors` gives the bytes of each that was announced, in their order."""
    with closing(writer):
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor)
