"""The ways in which a container stores a tensor. Each knows its blobs, and how to pack, unpack, check and multiply."""

from tensorbit.encodings.base import Encoded
from tensorbit.encodings.dense import Dense
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.nm import Sparse

__all__ = ["ENCODINGS", "Dense", "Encoded", "Entry", "Sparse", "encoding_of"]

ENCODINGS: dict[str, type[Encoded]] = {encoding.name: encoding for encoding in (Dense, Sparse)}


def encoding_of(entry: Entry) -> type[Encoded]:
    return Sparse if entry.packable else Dense
