"""Every value, as the source has it."""

from collections.abc import Mapping
from functools import partial
from typing import Self

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import DTYPES, PACKABLE, to_numpy, to_torch
from tensorbit.encodings.base import Encoded, Layout, Product
from tensorbit.encodings.entry import Entry
from tensorbit.pattern import Array, Operand

NOT_FINITE = "holds NaN or infinity. Start from a sound copy of the model."


def is_finite(values: np.ndarray, dtype: str) -> bool:
    if dtype not in PACKABLE or not values.size:
        return bool(np.isfinite(values).all())
    rows = len(values) if values.ndim > 1 else 1
    _, not_finite = kernels.check(np.ascontiguousarray(values).reshape(rows, -1), None, dtype)
    return not_finite == 0


class Dense(Encoded):
    name = "dense"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry:
        return plain

    @staticmethod
    def fields(entry: Entry) -> dict[str, int | str]:
        return {}

    @staticmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        return {"values": Layout(DTYPES[entry.dtype].numpy, entry.shape)}

    @classmethod
    def encode(cls, entry: Entry, array: Array) -> Self:
        return cls(Entry(entry.shape, entry.dtype), {"values": array})

    def decode(self) -> Array:
        return self.blobs["values"]

    def rows(self, start: int, stop: int) -> Array:
        return self.blobs["values"][start:stop]

    def fault(self) -> str | None:
        return None if is_finite(self.blobs["values"], self.entry.dtype) else NOT_FINITE

    def operand(self) -> Operand:
        return Operand(self.entry.matrix[1], self.entry.dtype, self.blobs["values"])

    def product(self, first: int, last: int, threads: int) -> Product:
        weight = to_torch(self.blobs["values"], self.entry.dtype).reshape(self.entry.matrix)[first:last]
        return partial(_multiply, weight, self.entry.dtype, threads)


def _multiply(weight: Array, dtype: str, threads: int, inputs: Array) -> Array:
    import torch

    from tensorbit.cpu import program
    from tensorbit.matmul import linear

    if not inputs.is_cpu or dtype not in PACKABLE:  # widened in pieces, so never whole
        return torch.cat([linear(inputs, rows.float()) for rows in weight.split(8192)], 1)
    out = inputs.new_empty(len(inputs), len(weight))
    program.multiply(inputs.numpy(), Operand(weight.shape[1], dtype, to_numpy(weight)), out.numpy(), threads)
    return out
