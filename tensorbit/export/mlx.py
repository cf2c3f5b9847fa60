"""Export for mlx-lm. A weight is its code times its group's scale, plus its group's bias. Nothing here needs MLX."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tensorbit.dtypes import decode, narrow, to_stored
from tensorbit.encodings import Entry
from tensorbit.export.conversion import Conversion
from tensorbit.export.mlx_config import MlxConfig
from tensorbit.export.safetensors_writer import write_safetensors
from tensorbit.export.staging import CONFIG, config_and_tokenizer_files, staged
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.store import Store
from tensorbit.targets import MLX

HEADER_BYTES = 64
WORD_BITS = 32
RUN = 8  # codes that fill a whole number of bytes, whatever their width


def check(store: Store) -> int:
    MlxConfig.of(store)
    return HEADER_BYTES


def export(store: Store, folder: Path, documents: dict[str, bytes]) -> list[str]:
    described = MlxConfig.of(store)
    blueprint = described.blueprint
    conversion = Conversion(store, MLX, tables=(blueprint.embedding, blueprint.head))
    names = {name: blueprint.plain_name(name) for name in blueprint.tensors()}
    config = described.as_json()
    widths = {
        names[name].removesuffix(".weight"): {"group_size": row.group_size, "bits": row.bits}
        for name, (row, _) in conversion.storage.items()
        if name in names
    }
    if widths:  # the first stands for a module that is not listed, and there is none
        config["quantization"] = next(iter(widths.values())) | widths
    files = config_and_tokenizer_files(store) | documents
    files[CONFIG] = json.dumps(config, indent=2).encode()
    files["generation_config.json"] = json.dumps(described.generation_config(), indent=2).encode()
    entries = {key: entry for name in names for key, entry in _entries(conversion, name, names[name]).items()}
    arrays = (array for name in names for array in _arrays(conversion, name))
    with staged(folder, files) as staging:
        write_safetensors(staging / "model.safetensors", entries, arrays)
    return conversion.notes() + described.notes()


def _entries(conversion: Conversion, name: str, exported_name: str) -> dict[str, Entry]:
    """The tensors that stand for one of ours, in the order of `_arrays`."""
    entry = conversion.store.entries[name]
    if name not in conversion.storage:
        return {exported_name: entry}
    number_format = conversion.storage[name].number_format
    rows, columns = entry.shape
    module = exported_name.removesuffix(".weight")
    words = Entry((rows, columns * number_format.bits // WORD_BITS), "uint32")
    groups = Entry((rows, columns // number_format.group_size), entry.dtype)
    return {exported_name: words, f"{module}.scales": groups, f"{module}.biases": groups}


def _arrays(conversion: Conversion, name: str) -> Iterator[np.ndarray]:
    dtype = conversion.store.entries[name].dtype
    if name in conversion.storage:
        yield from map(np.concatenate, zip(*_packed(conversion, name), strict=True))
    elif conversion.takes_factors(name):
        yield narrow(conversion.vector(name), dtype)
    else:
        yield conversion.store.read(name)


def _packed(conversion: Conversion, name: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The words, the scales and the biases of a few rows at a time."""
    dtype = conversion.store.entries[name].dtype
    for rows, expected in conversion.rows(name):
        words = _pack(rows.ranks(), rows.number_format.bits)
        scales = to_stored(rows.scales, dtype)
        # Codes start from 0, so the lowest level of a format without offsets goes into the bias.
        lowest = rows.number_format.levels[0] * decode(scales, dtype)
        biases = to_stored(lowest if rows.offsets is None else -rows.offsets, dtype)
        conversion.require_same(name, _weights(words, scales, biases, dtype, expected.shape[1]), expected)
        yield words, scales, biases


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row becomes one little-endian stream of bits."""
    runs = codes.reshape(len(codes), -1, RUN)
    packed = np.zeros((*runs.shape[:2], 1), "<u8")
    for index in range(RUN):
        packed[..., 0] |= runs[..., index].astype(np.uint64) << bits * index
    return np.ascontiguousarray(packed.view(np.uint8)[..., :bits]).reshape(len(codes), -1).view("<u4")


def _weights(words: np.ndarray, scales: np.ndarray, biases: np.ndarray, dtype: str, columns: int) -> np.ndarray:
    """In fp32."""
    rows = len(words)
    bits = WORD_BITS * words.shape[1] // columns
    packed = np.zeros((rows, columns // RUN, RUN), np.uint8)
    packed[..., :bits] = words.view(np.uint8).reshape(rows, -1, bits)
    codes = np.empty_like(packed)
    runs = packed.view("<u8")[..., 0]
    largest_code = 2**bits - 1
    for index in range(RUN):
        codes[..., index] = (runs >> (bits * index)) & largest_code
    groups = codes.reshape(*scales.shape, -1) * decode(scales, dtype)[..., None] + decode(biases, dtype)[..., None]
    return groups.reshape(rows, columns)


def read_back(file: Path, store: Store, threads: int) -> Store:
    return _Unpacked(file, store)


class _Unpacked(Store):
    """An export's weights, in the source's type, as MLX expands them. A wrapper's towers stay the container's."""

    def __init__(self, file: Path, store: Store) -> None:
        super().__init__(file, MLX.name, files=store.files, is_export=True)
        self.packed = Checkpoint(file)
        self.container = store
        self.entries = {name: Entry(entry.shape, entry.dtype) for name, entry in store.entries.items()}
        blueprint = MlxConfig.of(store).blueprint
        self.names = {name: blueprint.plain_name(name) for name in blueprint.tensors()}

    def read(self, name: str) -> np.ndarray:
        if name not in self.names:
            return self.container.read(name)
        stored = self.packed.read(self.names[name])
        module = self.names[name].removesuffix(".weight")
        if f"{module}.scales" not in self.packed.entries:
            return stored
        entry = self.entries[name]
        scales, biases = (self.packed.read(f"{module}.{kind}") for kind in ("scales", "biases"))
        return to_stored(_weights(stored, scales, biases, entry.dtype, entry.shape[1]), entry.dtype)
