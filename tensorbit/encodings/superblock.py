"""Integers whose scales are whole multiples of their superblock's step, as llama.cpp's K types have them."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from tensorbit.dtypes import decode, narrow
from tensorbit.encodings.base import Layout
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.planes import BitPlanes
from tensorbit.encodings.quantized import parse_named
from tensorbit.quantized import Quantized
from tensorbit.scale_schemes import SUPERBLOCK, SuperblockScales


class Superblock(BitPlanes):
    name = "superblock"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        return parse_named(plain, fields, lambda row: row.has_superblocks)

    @staticmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        row = entry.number_format
        assert row is not None and isinstance(row.scales, SuperblockScales)
        rows, columns = entry.matrix
        return {
            "values": BitPlanes.planes_layout(entry),
            "multiples": Layout("i1", (rows, columns // row.group_size, row.scales.numbers)),
            "steps": Layout("<f4", (rows, columns // SUPERBLOCK, row.scales.numbers)),
            "factors": Layout("<i2", (columns,)),
        }

    @classmethod
    def of(cls, entry: Entry, quantized: Quantized, mask: np.ndarray | None = None) -> Self:
        blobs = {
            "values": cls.planes(quantized),
            "multiples": quantized.multiples(),
            "steps": quantized.steps,
            "factors": narrow(quantized.factors, "bf16"),
        }
        return cls(entry, blobs)

    def quantized(self, first: int = 0, last: int | None = None) -> Quantized:
        row = self.entry.number_format
        assert row is not None
        steps = self.blobs["steps"][first:last]
        numbers = self.blobs["multiples"][first:last] * steps.repeat(SUPERBLOCK // row.group_size, 1)
        offsets = numbers[..., 1] if row.scales.has_offsets else None
        factors = decode(self.blobs["factors"], "bf16")
        return Quantized(row, self.levels(first, last), numbers[..., 0], factors, offsets, steps)
