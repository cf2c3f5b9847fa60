"""Parse a GGUF file's header, within limits. The `gguf` package's reader has none, and is slow on a vocabulary."""

import itertools
import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from tensorbit.errors import TensorbitError
from tensorbit.formats.store import is_name, is_shape, map_bytes
from tensorbit.pattern import ceil_div

MAGIC = b"GGUF"
VERSIONS = (2, 3)
MAX_HEADER_BYTES = 64 << 20
MAX_KEYS = 4096
MAX_TENSORS = 65536
MAX_STRINGS = 2 << 20  # in all arrays together, which are mostly tokens and merges
MAX_RANK = 4
SPLIT_NAME = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)
UINT32 = struct.Struct("<I")
UINT64 = struct.Struct("<Q")


class StoredTensor(NamedTuple):
    path: Path
    offset: int  # in that file
    shape: tuple[int, ...]  # as numpy has it, which is the reverse of ggml's order
    ggml_type: GGMLQuantizationType

    @property
    def block_size(self) -> int:
        """How many weights of a row are stored together. It is 1 for floats."""
        return GGML_QUANT_SIZES[self.ggml_type][0]

    def bytes_of(self, weights: int) -> int:
        return weights // self.block_size * GGML_QUANT_SIZES[self.ggml_type][1]

    @property
    def length(self) -> int:
        return self.bytes_of(math.prod(self.shape))


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def part_names(name: str) -> list[str]:
    """The names of all the files of a split model, from that of any one. A whole model has one."""
    found = SPLIT_NAME.fullmatch(name)
    if not found or not int(found["count"]):
        return [name]
    return [f"{found['stem']}-{part:05}-of-{found['count']}.gguf" for part in range(1, int(found["count"]) + 1)]


def read_header(path: Path) -> Header:
    cursor = _Cursor(path)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise TensorbitError(f"{path} is no GGUF file. If it is a Git LFS pointer, run `git lfs pull` there.")
    _require_version(path, cursor.number(UINT32))
    tensor_count = cursor.count(MAX_TENSORS, "tensors")
    key_count = cursor.count(MAX_KEYS, "keys")
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    tensors = dict(cursor.tensor() for _ in range(tensor_count))
    if len(metadata) < key_count or len(tensors) < tensor_count:
        raise cursor.damaged("it has a key or a tensor twice")

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged("its alignment is no power of two")
    data_start = alignment * ceil_div(cursor.position, alignment)
    tensors = {name: tensor._replace(offset=data_start + tensor.offset) for name, tensor in tensors.items()}
    _require_room(cursor, tensors)
    return Header(metadata, tensors)


def _require_version(path: Path, version: int) -> None:
    if version in VERSIONS:
        return
    if int.from_bytes(UINT32.pack(version), "big") in VERSIONS:
        raise TensorbitError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
    raise TensorbitError(f"{path} has version {version} of GGUF, and only 2 and 3 are read. Convert the model again.")


def _require_room(cursor: "_Cursor", tensors: dict[str, StoredTensor]) -> None:
    in_order = sorted(tensors, key=lambda name: (tensors[name].offset, tensors[name].length))
    for name in in_order:
        if tensors[name].offset + tensors[name].length > cursor.file_size:
            raise TensorbitError(f"{cursor.path} is cut short inside {name}. Fetch it again.")
    for name, following in itertools.pairwise(in_order):
        if tensors[name].offset + tensors[name].length > tensors[following].offset:
            raise cursor.damaged(f"{name} and {following} overlap")


class _Cursor:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file_size = path.stat().st_size
        self.data = map_bytes(path, 0, min(self.file_size, MAX_HEADER_BYTES)).data
        self.position = 0
        self.strings_left = MAX_STRINGS

    def damaged(self, cause: str) -> TensorbitError:
        return TensorbitError(f"The header of {self.path} is damaged: {cause}. Fetch it again.")

    def past_limit(self, limit: str) -> TensorbitError:
        return TensorbitError(f"The header of {self.path} is past the limit of {limit}. It is likely damaged.")

    def take(self, length: int) -> memoryview:
        start = self.position
        self.position += length
        if self.position > MAX_HEADER_BYTES:
            raise self.past_limit(f"{MAX_HEADER_BYTES >> 20} MiB")
        if self.position > self.file_size:
            raise TensorbitError(f"{self.path} is cut short inside its header. Fetch it again.")
        return self.data[start : self.position]

    def number(self, kind: struct.Struct) -> int:
        return kind.unpack(self.take(kind.size))[0]

    def count(self, most: int, what: str) -> int:
        count = self.number(UINT64)
        if count > most:
            raise self.past_limit(f"{most:,} {what}")
        return count

    def string(self) -> str:
        return str(self.take(self.number(UINT64)), "utf-8", "replace")

    def value(self) -> object:
        """An array of numbers stays a numpy array."""
        kind = self.number(UINT32)
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(kind, 1).item()
        item_kind = self.number(UINT32)
        count = self.number(UINT64)
        if item_kind != GGUFValueType.STRING:
            return self._numbers(item_kind, count)
        self.strings_left -= count
        if self.strings_left < 0:
            raise self.past_limit(f"{MAX_STRINGS:,} strings")
        return [self.string() for _ in range(count)]

    def _numbers(self, kind: Any, count: int) -> np.ndarray:
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise self.damaged(f"a value has the type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).copy()

    def tensor(self) -> tuple[str, StoredTensor]:
        """Its offset counts from the end of the header."""
        name = self.string()
        rank = self.number(UINT32)
        if not is_name(name) or rank > MAX_RANK:
            raise self.damaged("a tensor has no valid name or rank")
        shape = [self.number(UINT64) for _ in range(rank)][::-1] or [1]
        type_number = self.number(UINT32)
        if type_number not in GGML_QUANT_SIZES:
            raise TensorbitError(
                f"{name} in {self.path} has the type {type_number}, which the gguf package does not know. Upgrade that."
            )
        tensor = StoredTensor(self.path, self.number(UINT64), tuple(shape), GGMLQuantizationType(type_number))
        if not is_shape(shape) or shape[-1] % tensor.block_size:
            raise self.damaged(f"{name} has a shape that {tensor.ggml_type.name} cannot hold")
        return name, tensor
