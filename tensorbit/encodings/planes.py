"""What the encodings for other runtimes share: codes in planes of bits, and no kernel of ours.

Such a matrix is decoded as it is loaded.
"""

from functools import cache
from typing import Any, Self

import numpy as np

from tensorbit.encodings.base import Layout, Product
from tensorbit.encodings.dense import Dense
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.quantized import QuantizedEncoding
from tensorbit.pattern import Array, Operand
from tensorbit.quantized import Quantized, levels_of


class BitPlanes(QuantizedEncoding):
    @staticmethod
    def planes_layout(entry: Entry) -> Layout:
        assert entry.bits is not None
        rows, columns = entry.matrix
        return Layout("u1", (entry.bits, rows, columns // 8))

    @staticmethod
    def planes(quantized: Quantized) -> np.ndarray:
        codes = quantized.ranks()
        bits = range(quantized.number_format.bits)
        return np.stack([np.packbits(codes & 1 << bit, axis=1, bitorder="little") for bit in bits])

    def levels(self, first: int, last: int | None) -> np.ndarray:
        assert self.entry.number_format is not None
        planes = self.blobs["values"][::-1, first:last]
        codes = np.zeros((planes.shape[1], self.entry.matrix[1]), np.uint8)
        for plane in planes:
            codes += codes
            codes |= np.unpackbits(plane, axis=1, bitorder="little")
        return levels_of(codes, self.entry.number_format)

    def exact(self, first: int, last: int) -> Array:
        with np.errstate(all="ignore"):  # `fault` reports what is not finite
            return self.quantized(first, last).weights()

    def to(self, device: Any) -> Self:
        """The blobs stay where they are, since numpy decodes them."""
        return self

    def _as_dense(self, first: int, last: int) -> Dense:
        values = self.narrowed(first, last)
        return Dense(Entry(values.shape, self.entry.dtype), {"values": values})

    def operand(self) -> Operand:
        return self._as_dense(0, self.entry.matrix[0]).operand()

    def product(self, first: int, last: int, threads: int) -> Product:
        @cache
        def on_device(device: Any) -> Product:
            return self._as_dense(first, last).to(device).product(0, last - first, threads)

        return lambda inputs: on_device(inputs.device)(inputs)
