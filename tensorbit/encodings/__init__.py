"""The ways in which a container stores a tensor. Each knows its blobs, and how to pack, unpack, check and multiply."""

from dataclasses import replace

from tensorbit.encodings.base import Encoded
from tensorbit.encodings.dense import Dense
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.integer import Integer
from tensorbit.encodings.nm import Sparse
from tensorbit.pattern import Array

__all__ = ["ENCODINGS", "Dense", "Encoded", "Entry", "Integer", "Sparse", "encode", "encoding_of"]

ENCODINGS: dict[str, type[Encoded]] = {encoding.name: encoding for encoding in (Dense, Sparse, Integer)}


def encoding_of(entry: Entry) -> type[Encoded]:
    return Integer if entry.bits else Sparse if entry.packable else Dense


def encode(entry: Entry, array: Array) -> Encoded:
    """From values in the source's shape, without loss."""
    return (Sparse if entry.packable else Dense).encode(replace(entry, number_format=None), array)
