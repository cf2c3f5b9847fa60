"""Read the packed container (docs/format.md)."""

import hashlib
import math
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tensorbit.dtypes import DTYPES
from tensorbit.encodings import ENCODINGS, Encoded, Entry, encoding_of
from tensorbit.errors import TensorbitError
from tensorbit.formats.checkpoint import is_carried_name
from tensorbit.formats.store import MAX_INDEX, Store, is_count, is_name, is_shape, map_bytes, parse_object
from tensorbit.pattern import ceil_div

MAGIC = b"\x89TBM\r\n\x1a\n"
# The two versions differ only in that the second compresses the files that it carries.
PLAIN_VERSION = 1
DEFLATED_VERSION = 2
MAX_INFLATED = 256 << 20  # bytes of one such file
FIELDS = struct.Struct("<8sQQQ")  # magic, version, index offset, index length
HEADER_BYTES = 64  # the fields, then the sha256 of the fields and the index
ALIGNMENT = 64  # bytes
CHUNK = 16 << 20  # bytes


class Blob(NamedTuple):
    """A run of bytes in the file: an embedded file, or one array of a tensor."""

    offset: int
    length: int
    sha256: str  # of the bytes and their padding

    @property
    def end(self) -> int:
        return self.offset + ceil_div(self.length, ALIGNMENT) * ALIGNMENT


class Index(TypedDict):
    """The JSON at the end of the file."""

    tensors: dict[str, dict[str, object]]  # encoding, dtype and shape, then the encoding's own fields and its blobs
    files: dict[str, Blob]
    provenance: dict[str, Any]


class Container(Store):
    """A packed model.tbm. Opening it checks the header and the index, and `check_bytes` checks the rest."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "packed")
        self.version = 0
        self.blobs: dict[str, dict[str, Blob]] = {}
        self.file_blobs: dict[str, Blob] = {}
        index, index_offset = self._read_index()
        self.format = f"packed, version {self.version}"
        self.provenance = index["provenance"]
        for name, spec in index["tensors"].items():
            self._add_tensor(name, spec)
        for name, place in index["files"].items():
            if not is_carried_name(name):
                raise self.damaged(f"the embedded file {name!r} has an unsafe name")
            self.file_blobs[name] = self._parse_blob(name, place)
            self.files[name] = partial(self._read_file, name)
        self._require_contiguous(index_offset)

    def _require_contiguous(self, index_offset: int) -> None:
        """The blobs must fill the file from the header to the index, with no gap and no overlap."""
        end = HEADER_BYTES
        for name, blob in sorted(self._all_blobs(), key=lambda item: item[1]):
            if blob.offset != end or blob.end > index_offset:
                raise self.damaged(f"{name} lies outside its place in the file")
            end = blob.end
        if end != index_offset:
            raise self.damaged("it holds bytes that its index does not list")

    def _read_index(self) -> tuple[Index, int]:
        """Read the index, whose items are still to be checked, and give its offset."""
        with self.path.open("rb") as file:
            header = file.read(HEADER_BYTES)
            if len(header) < HEADER_BYTES or not header.startswith(MAGIC):
                raise self.damaged("it is cut short, or has the wrong magic")
            _, self.version, offset, length = FIELDS.unpack_from(header)
            if self.version not in (PLAIN_VERSION, DEFLATED_VERSION):
                raise TensorbitError(
                    f"{self.path} has format version {self.version}, and this Tensorbit reads up to "
                    f"{DEFLATED_VERSION}. Upgrade it."
                )
            if length > MAX_INDEX:
                raise self.damaged("its index is above the limit of 256 MiB")
            if offset + length != self.path.stat().st_size:
                raise self.damaged(f"it is cut short or padded, since its header gives {offset + length} bytes")
            file.seek(offset)
            text = file.read(length)
        if hashlib.sha256(header[: FIELDS.size] + text).digest() != header[FIELDS.size :]:
            raise self.damaged("the checksum of its header and index is wrong")
        match parse_object(text, f"The index of {self.path}"):
            case {"tensors": dict(tensors), "files": dict(files), "provenance": dict(provenance)}:
                return Index(tensors=tensors, files=files, provenance=provenance), offset
        raise self.damaged("its index lacks a section")

    def _parse_blob(self, name: str, spec: object) -> Blob:
        match spec:
            case [offset, length, str(sha256)] if is_count(offset) and is_count(length):
                return Blob(offset, length, sha256)
        raise self.damaged(f"{name!r} has no valid place")

    def _parse_entry(self, name: str, spec: dict[str, object]) -> Entry | None:
        match spec:
            case {"encoding": str(encoding)} if encoding not in ENCODINGS:
                raise TensorbitError(f"{name!r} in {self.path} has the encoding {encoding!r}. Upgrade Tensorbit.")
            case {"encoding": str(encoding), "dtype": str(dtype), "shape": shape}:
                if dtype in DTYPES and is_shape(shape):
                    return ENCODINGS[encoding].parse(Entry(tuple(shape), dtype), spec)
        return None

    def _add_tensor(self, name: str, spec: dict[str, object]) -> None:
        entry = self._parse_entry(name, spec)
        if entry is None:
            raise self.damaged(f"the entry of {name!r} is malformed")
        layout = encoding_of(entry).layout(entry)
        lengths = {part: math.prod(shape) * np.dtype(dtype).itemsize for part, (dtype, shape) in layout.items()}
        blobs = {part: self._parse_blob(name, spec.get(part)) for part in lengths}
        if not is_name(name) or any(blobs[part].length != length for part, length in lengths.items()):
            raise self.damaged(f"the name or shape of {name!r} does not fit its bytes")
        self.entries[name] = entry
        self.blobs[name] = blobs

    def _all_blobs(self) -> list[tuple[str, Blob]]:
        tensors = [(name, blob) for name, blobs in self.blobs.items() for blob in blobs.values()]
        return [*tensors, *self.file_blobs.items()]

    def chunks(self, name: str, blob: Blob) -> Iterator[np.ndarray]:
        """Yield a blob with its padding, in pieces. Raises after the last one if the checksum is wrong."""
        checksum = hashlib.sha256()
        with ThreadPoolExecutor(1) as pool:
            for start in range(blob.offset, blob.end, CHUNK):
                chunk = map_bytes(self.path, start, min(CHUNK, blob.end - start))
                hashing = pool.submit(checksum.update, chunk.data)
                yield chunk
                hashing.result()
        self._require_checksum(name, blob, checksum.hexdigest())

    def _require_checksum(self, name: str, blob: Blob, sha256: str) -> None:
        if sha256 != blob.sha256:
            raise self.damaged(f"the checksum of {name} is wrong")

    def _check_blob(self, name: str, blob: Blob) -> None:
        checksum = hashlib.sha256()
        for start in range(blob.offset, blob.end, CHUNK):
            checksum.update(map_bytes(self.path, start, min(CHUNK, blob.end - start)).data)
        self._require_checksum(name, blob, checksum.hexdigest())

    def check_bytes(self) -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda item: self._check_blob(*item), self._all_blobs()))

    def _read_file(self, name: str) -> bytes:
        blob = self.file_blobs[name]
        self._check_blob(name, blob)
        stored = map_bytes(self.path, blob.offset, blob.length).tobytes()
        if self.version == PLAIN_VERSION:
            return stored
        stream = zlib.decompressobj()
        with suppress(zlib.error):
            data = stream.decompress(stored, MAX_INFLATED)
            if stream.eof:
                return data
        raise self.damaged(f"{name} is no zlib stream of at most 256 MiB")

    def _view(self, name: str, part: str, dtype: str) -> np.ndarray:
        blob = self.blobs[name][part]
        return self.mapper(self.path, blob.offset, blob.length).view(dtype)

    def hashes(self, name: str) -> dict[str, str]:
        """The sha256 of each of a tensor's blobs."""
        return {part: blob.sha256 for part, blob in self.blobs[name].items()}

    def stored_bytes(self, name: str) -> int:
        return sum(blob.length for blob in self.blobs[name].values())

    def encoded(self, name: str) -> Encoded:
        entry = self.entries[name]
        encoding = encoding_of(entry)
        layout = encoding.layout(entry)
        blobs = {part: self._view(name, part, dtype).reshape(shape) for part, (dtype, shape) in layout.items()}
        return encoding(entry, blobs)

    def read(self, name: str) -> np.ndarray:
        return self.encoded(name).decode().view(DTYPES[self.entries[name].dtype].numpy)

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        return self.encoded(name).rows(start, stop).view(DTYPES[self.entries[name].dtype].numpy)
