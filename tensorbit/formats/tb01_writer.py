"""Write the original Tensorbit's formats (docs/tb01.md)."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorbit import kernels
from tensorbit.artifacts import atomic
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats import tb01

CHUNK_GROUPS = 1 << 18  # groups whose masks are made at once


class TensorBytes(NamedTuple):
    """The three pieces of a `.tb` file, in order."""

    header: bytes
    weights: memoryview
    masks: memoryview


def original_config(config: dict[str, Any]) -> dict[str, str | float]:
    """Describe a Hugging Face config in the original's words."""
    rope = config.get("rope_parameters")
    settings = config | rope if isinstance(rope, dict) else config
    description = {"architecture": config.get("model_type", "llama")}
    for key, names in tb01.CONFIG_KEYS.items():
        value = next((settings[name] for name in names if settings.get(name)), None)
        if isinstance(value, int | float):
            description[key] = value
    return description


def tensor_bytes(entry: Entry, array: np.ndarray) -> TensorBytes:
    matrix = entry.to_matrix(array)
    masks = _masks(entry, matrix)
    n, m = entry.pattern or (0, 0)
    header = tb01.Header(
        magic=tb01.MAGIC,
        version=tb01.VERSION,
        n=n,
        m=m,
        weight_count=entry.count,
        mask_bytes=masks.nbytes,
        weights_offset=tb01.HEADER_BYTES,
        masks_offset=tb01.HEADER_BYTES + matrix.nbytes,
        precision=tb01.PRECISIONS.index(entry.dtype),
    )
    padded_header = tb01.HEADER.pack(*header).ljust(tb01.HEADER_BYTES, b"\0")
    return TensorBytes(padded_header, matrix.reshape(-1).view(np.uint8).data, masks.view(np.uint8).data)


def _masks(entry: Entry, matrix: np.ndarray) -> np.ndarray:
    """Make a mask with exactly N bits for each group, also where a kept weight is zero."""
    if entry.pattern is None:
        return np.empty(0, np.uint8)
    m = entry.pattern.m
    groups = matrix.reshape(-1)[: entry.count // m * m].reshape(-1, m)
    masks = np.empty(len(groups), f"<u{tb01.mask_width(m)}")
    for start in range(0, len(groups), CHUNK_GROUPS):
        chunk = slice(start, start + CHUNK_GROUPS)
        magnitudes = groups[chunk].view(f"<u{matrix.itemsize}") << 1  # the shift drops the sign
        masks[chunk] = tb01.mask_bits(kernels.choose_mask(magnitudes != 0, entry.pattern))
    return masks


def write_tb(path: Path, pieces: TensorBytes) -> None:
    with atomic(path) as file:
        file.writelines(pieces)


def write_tbm(
    path: Path,
    tensors: Iterable[tuple[str, Entry, np.ndarray]],
    description: Mapping[str, object],
    files: Mapping[str, bytes],
    provenance: Mapping[str, object],
    loose: bool = False,
) -> None:
    """Write a container, and with `loose` also a `.tb` file beside it for each tensor."""
    listed: list[tb01.ListedTensor] = []
    extras: dict[str, tb01.ExtensionTensor] = {}
    loose_names: set[str] = set()
    with atomic(path) as file:
        for name, entry, array in tensors:
            if entry.dtype not in tb01.PRECISIONS:  # TB01 has no integer types
                extras[name] = {"shape": entry.shape, "dtype": entry.dtype, "data": _base64(array.tobytes())}
                continue
            pieces = tensor_bytes(entry, array)
            listed.append(_listing(name, entry, file.tell(), len(pieces.masks)))
            checksum = hashlib.sha256()
            for piece in pieces:
                file.write(piece)
                checksum.update(piece)
            extras[name] = {"shape": entry.shape, "transposed": entry.transposed, "sha256": checksum.hexdigest()}
            if loose:
                file_name = tb01.file_name(name)
                if file_name in loose_names:
                    raise TensorbitError(f"Two tensors would share the file {file_name}. Rename one.")
                loose_names.add(file_name)
                write_tb(path.parent / file_name, pieces)
        embedded = {name: _base64(data) for name, data in files.items()}
        extension = tb01.Extension(tensors=extras, files=embedded, provenance=dict(provenance))
        index = _index_text(description, listed, extension).encode()
        file.write(index + len(index).to_bytes(tb01.LENGTH_BYTES, "little"))


def _listing(name: str, entry: Entry, offset: int, mask_bytes: int) -> tb01.ListedTensor:
    n, m = entry.pattern or (0, 0)
    is_matrix = len(entry.shape) > 1 and entry.count > 0
    return tb01.ListedTensor(
        name=name,
        offset=offset,
        shape=entry.matrix if is_matrix else (entry.count, 1),
        nm_n=n,
        nm_m=m,
        dtype=entry.dtype,
        num_weights=entry.count,
        num_mask_bytes=mask_bytes,
    )


def _index_text(description: Mapping[str, object], listed: list[tb01.ListedTensor], extension: tb01.Extension) -> str:
    """Write the index as the original's parser needs it: no number has an exponent, and our extension is one string."""
    settings = []
    for key in tb01.CONFIG_KEYS:
        value = description.get(key)
        if isinstance(value, float):
            settings.append(f'"{key}":{np.format_float_positional(value, trim="0")}')
        elif isinstance(value, int):
            settings.append(f'"{key}":{int(value)}')
    payload = json.dumps(extension, sort_keys=True).encode()
    sections = {
        "architecture": json.dumps(description["architecture"]),
        "config": "{" + ",".join(settings) + "}",
        "tensors": json.dumps(listed, separators=(",", ":")),
        tb01.EXTENSION: json.dumps(hashlib.sha256(payload).hexdigest() + _base64(payload)),
    }
    return "{" + ",".join(f'"{key}":{text}' for key, text in sections.items()) + "}"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
