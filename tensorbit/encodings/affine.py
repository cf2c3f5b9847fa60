"""Integers with a float for each group's scale and one for its offset, as MLX has them."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from tensorbit.dtypes import decode, narrow
from tensorbit.encodings.base import Layout
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.planes import BitPlanes
from tensorbit.encodings.quantized import parse_named
from tensorbit.quantized import Quantized
from tensorbit.scale_schemes import AffineScales


class Affine(BitPlanes):
    name = "affine"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        return parse_named(plain, fields, lambda row: isinstance(row.scales, AffineScales))

    @staticmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        assert entry.number_format is not None
        rows, columns = entry.matrix
        groups = Layout("<f4", (rows, columns // entry.number_format.group_size))
        values = BitPlanes.planes_layout(entry)
        return {"values": values, "scales": groups, "offsets": groups, "factors": Layout("<i2", (columns,))}

    @classmethod
    def of(cls, entry: Entry, quantized: Quantized, mask: np.ndarray | None = None) -> Self:
        blobs = {
            "values": cls.planes(quantized),
            "scales": quantized.scales,
            "offsets": quantized.offsets,
            "factors": narrow(quantized.factors, "bf16"),
        }
        return cls(entry, blobs)

    def quantized(self, first: int = 0, last: int | None = None) -> Quantized:
        assert self.entry.number_format is not None
        scales = self.blobs["scales"][first:last]
        offsets = self.blobs["offsets"][first:last]
        factors = decode(self.blobs["factors"], "bf16")
        return Quantized(self.entry.number_format, self.levels(first, last), scales, factors, offsets)
