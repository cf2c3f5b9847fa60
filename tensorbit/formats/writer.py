"""Write the packed container (docs/format.md), one tensor at a time."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorbit.artifacts import atomic
from tensorbit.dtypes import to_numpy
from tensorbit.encodings import Encoded, Entry, encoding_of
from tensorbit.formats.container import (
    ALIGNMENT,
    DEFLATED_VERSION,
    FIELDS,
    HEADER_BYTES,
    MAGIC,
    PLAIN_VERSION,
    Blob,
    Container,
    Index,
)
from tensorbit.formats.store import Store
from tensorbit.pattern import Array


def _version_for(recipe: object) -> int:
    """For a goal, every byte counts. Other models keep the version that all releases read."""
    return DEFLATED_VERSION if isinstance(recipe, dict) and "goal" in recipe else PLAIN_VERSION


def deflated(data: bytes) -> bytes:
    return zlib.compress(data, level=9)


def _index_entry(entry: Entry, blobs: dict[str, Blob]) -> dict[str, object]:
    encoding = encoding_of(entry)
    return {"encoding": encoding.name, "dtype": entry.dtype, "shape": entry.shape, **encoding.fields(entry), **blobs}


def _blob_of(length: int) -> Blob:
    """It stands for any blob of that length in the index of a file below a terabyte."""
    return Blob(10**12 - 1, length, "0" * 64)


def _padded_bytes(length: int) -> int:
    return length + -length % ALIGNMENT


def tensor_bytes(name: str, entry: Entry) -> int:
    """At most what a tensor adds to a container: its blobs, their padding, and its entry in the index."""
    lengths = {part: blob.length for part, blob in encoding_of(entry).layout(entry).items()}
    listed = _index_entry(entry, {part: _blob_of(length) for part, length in lengths.items()})
    return sum(map(_padded_bytes, lengths.values())) + len(json.dumps({name: listed}, separators=(",", ":")))


def file_bytes(name: str, length: int) -> int:
    """Likewise, for a file that it carries."""
    return _padded_bytes(length) + len(json.dumps({name: _blob_of(length)}))


class Writer:
    """Appends blobs to an open container, and hashes each on another thread meanwhile. See `write_container`."""

    def __init__(self, file: IO[bytes], pool: ThreadPoolExecutor, provenance: dict[str, Any]) -> None:
        self._version = _version_for(provenance.get("recipe"))
        self._file = file
        self._pool = pool
        self.provenance = provenance
        self._tensors: dict[str, dict[str, object]] = {}
        self._files: dict[str, Blob] = {}
        file.write(bytes(HEADER_BYTES))  # filled in last

    def _write(self, array: Array) -> Blob:
        data = np.ascontiguousarray(to_numpy(array)).reshape(-1).view(np.uint8).data
        offset = self._file.tell()
        padding = bytes(-len(data) % ALIGNMENT)
        hashing = self._pool.submit(hashlib.sha256, data)
        self._file.write(data)
        self._file.write(padding)
        checksum = hashing.result()
        checksum.update(padding)
        return Blob(offset, len(data), checksum.hexdigest())

    def _add_to_index(self, name: str, entry: Entry, blobs: dict[str, Blob]) -> None:
        self._tensors[name] = _index_entry(entry, blobs)

    def add(self, name: str, tensor: Encoded) -> None:
        self._add_to_index(name, tensor.entry, {part: self._write(blob) for part, blob in tensor.blobs.items()})

    def add_file(self, name: str, data: bytes) -> None:
        if self._version == DEFLATED_VERSION:
            data = deflated(data)
        self._files[name] = self._write(np.frombuffer(data, np.uint8))

    def copy(self, store: Store, name: str) -> None:
        """Take a tensor from another store. One from a container is checked on the way."""
        if not isinstance(store, Container):
            self.add(name, store.encoded(name))
            return
        blobs = {}
        for part, blob in store.blobs[name].items():
            blobs[part] = blob._replace(offset=self._file.tell())
            for chunk in store.chunks(name, blob):
                self._file.write(chunk.data)
        self._add_to_index(name, store.entries[name], blobs)

    def _finish(self) -> None:
        index = Index(tensors=self._tensors, files=self._files, provenance=self.provenance)
        text = json.dumps(index, sort_keys=True, separators=(",", ":")).encode()
        fields = FIELDS.pack(MAGIC, self._version, self._file.tell(), len(text))
        self._file.write(text)
        self._file.seek(0)
        self._file.write(fields + hashlib.sha256(fields + text).digest())


@contextmanager
def write_container(path: Path, provenance: dict[str, Any]) -> Iterator[Writer]:
    """The file appears at `path` when the block ends without an error."""
    with atomic(path) as file, ThreadPoolExecutor(1) as pool:
        writer = Writer(file, pool, provenance)
        yield writer
        writer._finish()
