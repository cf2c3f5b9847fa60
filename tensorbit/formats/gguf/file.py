"""The tensors of a GGUF file, whole or split, under llama.cpp's names. Each is decoded when it is read."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from tensorbit.dtypes import DTYPES
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats.gguf.header import Header, StoredTensor, part_names, read_header
from tensorbit.formats.store import Store

PLAIN_TYPES = {
    GGMLQuantizationType.BF16: "bf16",
    GGMLQuantizationType.F16: "fp16",
    GGMLQuantizationType.F32: "fp32",
    GGMLQuantizationType.F64: "fp64",
    GGMLQuantizationType.I8: "int8",
    GGMLQuantizationType.I16: "int16",
    GGMLQuantizationType.I32: "int32",
    GGMLQuantizationType.I64: "int64",
}
MOST_SHOWN = 200  # characters of a string in the metadata


class GgufFile(Store):
    """A quantized tensor reads as fp32."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "gguf")
        headers = _read_parts(path)
        self.paths = list(headers)
        self.metadata = headers[self.paths[0]].metadata
        self.tensors = {name: tensor for header in headers.values() for name, tensor in header.tensors.items()}
        count = sum(len(header.tensors) for header in headers.values())
        if len(self.tensors) != count or count != self.setting("split.tensors.count", int, count):
            raise TensorbitError(f"The parts of {path} do not belong together. Fetch them all again.")
        self.entries = {name: _entry(tensor) for name, tensor in self.tensors.items()}
        self.provenance = {key: _brief(value) for key, value in self.metadata.items()}

    def setting(self, key: str, kind: type, default: Any = None) -> Any:
        """A value of the metadata, if it is there and of this type."""
        value = self.metadata.get(key)
        return value if type(value) is kind else default

    @property
    def architecture(self) -> str:
        return self.setting("general.architecture", str, "")

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @property
    def bits_per_weight(self) -> float:
        """Of the tensors alone, as llama.cpp counts them."""
        weights = sum(entry.count for entry in self.entries.values())
        return 8 * sum(map(self.stored_bytes, self.entries)) / max(1, weights)

    def stored_bytes(self, name: str) -> int:
        return self.tensors[name].length

    def read(self, name: str) -> np.ndarray:
        return self.rows(name, 0, self.entries[name].shape[0])

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        count, *row_shape = self.entries[name].shape
        if not row_shape:  # a block holds several of a vector's rows
            return self._values(name, 0, (count,))[start:stop]
        return self._values(name, start * math.prod(row_shape), (min(stop, count) - start, *row_shape))

    def matrix_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """As `Entry.matrix` counts them: through all the experts of a stack."""
        columns = self.entries[name].shape[-1]
        return self._values(name, start * columns, (stop - start, columns))

    def _values(self, name: str, first: int, shape: tuple[int, ...]) -> np.ndarray:
        """Those from the flat position `first` on."""
        tensor = self.tensors[name]
        data = self.mapper(tensor.path, tensor.offset + tensor.bytes_of(first), tensor.bytes_of(math.prod(shape)))
        if tensor.ggml_type in PLAIN_TYPES or not data.size:
            values = data.view(DTYPES[self.entries[name].dtype].numpy).reshape(shape)
            return np.require(values, requirements=["ALIGNED"])
        try:
            with np.errstate(all="ignore"):  # whoever reads it finds what is not finite
                return gguf.dequantize(data.reshape(*shape[:-1], -1), tensor.ggml_type)
        except NotImplementedError:
            raise TensorbitError(
                f"{name} in {self.path} is {tensor.ggml_type.name}, which the gguf package cannot decode. Upgrade that."
            ) from None


class GgufWeights(Store):
    """A file's weights under the names of the model that it was made from, with that one's config and tokenizer."""

    def __init__(self, file: GgufFile, source: Store) -> None:
        super().__init__(file.path, file.format, files=source.files, is_export=True)
        self.file = file
        self.source = source

    def block_size(self, name: str) -> int:
        """How many weights of a row the file stores together."""
        raise NotImplementedError


def _read_parts(path: Path) -> dict[Path, Header]:
    """The first part has the model's metadata."""
    given = read_header(path)
    count = given.metadata.get("split.count")
    if type(count) is not int or count < 2:
        return {path: given}
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise TensorbitError(f"{path} is one of {count} parts. Name them as in NAME-00001-of-{count:05}.gguf.")
    if missing := [part.name for part in paths if not part.is_file()]:
        raise TensorbitError(f"{path} is one of {count} parts, and {missing[0]} is not beside it. Fetch them all.")
    return {part: given if part == path else read_header(part) for part in paths}


def _entry(tensor: StoredTensor) -> Entry:
    if tensor.ggml_type in PLAIN_TYPES:
        return Entry(tensor.shape, PLAIN_TYPES[tensor.ggml_type])
    return Entry(tensor.shape, "fp32", ggml_type=tensor.ggml_type.name)


def _brief(value: Any) -> object:
    """As `inspect` shows it, and as JSON can hold it."""
    if isinstance(value, list | np.ndarray):
        return f"a list of {len(value)}"
    if isinstance(value, str) and len(value) > MOST_SHOWN:
        return f"{value[:MOST_SHOWN]}..."
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
