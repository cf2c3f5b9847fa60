"""The ways in which a container stores a tensor. Each knows its blobs, and how to pack, unpack, check and multiply.

Start with `Entry` in entry.py and `Encoded` in base.py. docs/format.md gives the bytes.
"""

from dataclasses import replace

from tensorbit.encodings.affine import Affine
from tensorbit.encodings.base import Encoded
from tensorbit.encodings.dense import Dense
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.integer import KNOWN_BY_BITS, Integer, NamedInteger
from tensorbit.encodings.nm import Sparse
from tensorbit.encodings.quantized import QuantizedEncoding
from tensorbit.encodings.superblock import Superblock
from tensorbit.number_formats import NumberFormat
from tensorbit.pattern import Array

__all__ = [
    "ENCODINGS",
    "Dense",
    "Encoded",
    "Entry",
    "Integer",
    "QuantizedEncoding",
    "Sparse",
    "encode",
    "encoding_of",
    "quantized_encoding",
]

ENCODINGS: dict[str, type[Encoded]] = {
    encoding.name: encoding for encoding in (Dense, Sparse, Integer, NamedInteger, Superblock, Affine)
}


def encoding_of(entry: Entry) -> type[Encoded]:
    if entry.number_format is None:
        return Sparse if entry.packable else Dense
    return quantized_encoding(entry.number_format)


def quantized_encoding(number_format: NumberFormat) -> type[QuantizedEncoding]:
    if number_format.has_superblocks:
        return Superblock
    if number_format.scales.has_offsets:
        return Affine
    plain_names = [row.name for row in KNOWN_BY_BITS.values()]
    return Integer if number_format.name in plain_names else NamedInteger


def encode(entry: Entry, array: Array) -> Encoded:
    """Store values that have the source's shape, without loss."""
    encoding = Sparse if entry.packable else Dense
    return encoding.encode(replace(entry, number_format=None), array)
