"""Integers whose scales are whole multiples of their superblock's step, as llama.cpp's K types have them.

These formats are for another runtime, so no kernel of ours multiplies by them: a matrix is decoded as it is loaded.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import numpy as np

from tensorbit.dtypes import decode, narrow
from tensorbit.encodings.base import Layout, Product
from tensorbit.encodings.dense import Dense
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.quantized import QuantizedEncoding, parse_named
from tensorbit.pattern import Array, Operand
from tensorbit.quantized import Quantized, levels_of
from tensorbit.scale_schemes import SUPERBLOCK, SuperblockScales


class Superblock(QuantizedEncoding):
    name = "superblock"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        return parse_named(plain, fields, has_superblocks=True)

    @staticmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        row = entry.number_format
        assert row is not None and isinstance(row.scales, SuperblockScales)
        rows, columns = entry.matrix
        return {
            "values": Layout("u1", (row.bits, rows, columns // 8)),
            "multiples": Layout("i1", (rows, columns // row.group_size, row.scales.numbers)),
            "steps": Layout("<f4", (rows, columns // SUPERBLOCK, row.scales.numbers)),
            "factors": Layout("<i2", (columns,)),
        }

    @classmethod
    def of(cls, entry: Entry, quantized: Quantized, mask: np.ndarray | None = None) -> Self:
        codes = quantized.ranks()
        planes = [
            np.packbits(codes & 1 << bit, axis=1, bitorder="little") for bit in range(quantized.number_format.bits)
        ]
        blobs = {
            "values": np.stack(planes),
            "multiples": quantized.multiples(),
            "steps": quantized.steps,
            "factors": narrow(quantized.factors, "bf16"),
        }
        return cls(entry, blobs)

    def quantized(self, first: int = 0, last: int | None = None) -> Quantized:
        row = self.entry.number_format
        assert row is not None
        steps = self.blobs["steps"][first:last]
        codes = np.zeros((len(steps), self.entry.matrix[1]), np.uint8)
        for plane in self.blobs["values"][::-1, first:last]:
            codes += codes
            codes |= np.unpackbits(plane, axis=1, bitorder="little")
        numbers = self.blobs["multiples"][first:last] * steps.repeat(SUPERBLOCK // row.group_size, 1)
        offsets = numbers[..., 1] if row.scales.has_offsets else None
        factors = decode(self.blobs["factors"], "bf16")
        return Quantized(row, levels_of(codes, row), numbers[..., 0], factors, offsets, steps)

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
