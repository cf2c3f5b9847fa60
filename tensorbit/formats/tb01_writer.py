"""Write the original Tensorbit's formats (docs/tb01.md)."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorbit import kernels
from tensorbit.artifacts import atomic
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats.tb01 import EXTENSION, HEADER, HEADER_BYTES, MAGIC, PRECISIONS, file_name, mask_width

# The original's config keys, and the Hugging Face names that hold each.
CONFIG_KEYS = {
    "num_layers": ("num_hidden_layers", "n_layer"),
    "hidden_size": ("hidden_size", "n_embd"),
    "num_heads": ("num_attention_heads", "n_head"),
    "num_kv_heads": ("num_key_value_heads", "num_attention_heads", "n_head"),
    "intermediate_size": ("intermediate_size", "ffn_dim", "n_inner"),
    "vocab_size": ("vocab_size",),
    "max_seq_len": ("max_position_embeddings", "n_positions"),
    "norm_eps": ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
    "rope_theta": ("rope_theta",),
}


def original_config(config: dict[str, Any]) -> dict[str, Any]:
    """The original's description of a Hugging Face config."""
    rope = config.get("rope_parameters")
    given = {**config, **(rope if isinstance(rope, dict) else {})}
    found = {key: next((given[name] for name in names if given.get(name)), None) for key, names in CONFIG_KEYS.items()}
    numbers = {key: value for key, value in found.items() if isinstance(value, int | float)}
    return {"architecture": config.get("model_type", "llama"), **numbers}


def _masks(entry: Entry, matrix: np.ndarray) -> np.ndarray:
    """Exactly N bits a group, also where a kept weight is zero."""
    if entry.pattern is None:
        return np.empty(0, np.uint8)
    m = entry.pattern.m
    groups = matrix.reshape(-1)[: entry.count // m * m].reshape(-1, m)
    masks = np.empty(len(groups), f"<u{mask_width(m)}")
    for start in range(0, len(groups), 1 << 18):
        magnitudes = groups[start : start + (1 << 18)].view(f"<u{matrix.itemsize}") << 1  # without the sign
        kept = kernels.select((magnitudes != 0).astype(np.int16) + 1, entry.pattern) != 0
        masks[start : start + len(kept)] = kept @ (1 << np.arange(m))
    return masks


def blob(entry: Entry, array: np.ndarray) -> list[Any]:
    """A `.tb` file's header, weights and masks."""
    matrix = entry.to_matrix(array)
    masks, (n, m) = _masks(entry, matrix), entry.pattern or (0, 0)
    sizes = entry.count, masks.nbytes, HEADER_BYTES, HEADER_BYTES + matrix.nbytes
    header = HEADER.pack(MAGIC, 1, n, m, *sizes, PRECISIONS.index(entry.dtype)).ljust(HEADER_BYTES, b"\0")
    return [header, matrix.reshape(-1).view(np.uint8).data, masks.view(np.uint8).data]


def write_tb(path: Path, pieces: list[Any]) -> None:
    with atomic(path) as file:
        file.writelines(pieces)


def write_tbm(
    path: Path,
    tensors: Iterable[tuple[str, Entry, np.ndarray]],
    description: dict[str, Any],
    files: Mapping[str, bytes],
    provenance: dict[str, Any],
    loose: bool = False,
) -> None:
    """A container; with `loose`, also a `.tb` file beside it for each tensor."""
    listed, written = [], set()
    extras: dict[str, dict[str, Any]] = {}
    with atomic(path) as file:
        for name, entry, array in tensors:
            if entry.dtype not in PRECISIONS:  # TB01 has no integer types
                extras[name] = {"shape": entry.shape, "dtype": entry.dtype, "data": _base64(array.tobytes())}
                continue
            pieces, checksum = blob(entry, array), hashlib.sha256()
            listed.append(_listing(name, entry, file.tell(), len(pieces[2])))
            for piece in pieces:
                file.write(piece)
                checksum.update(piece)
            extras[name] = {"shape": entry.shape, "transposed": entry.transposed, "sha256": checksum.hexdigest()}
            if loose:
                if file_name(name) in written:
                    raise TensorbitError(f"Two tensors would share the file {file_name(name)}. Rename one.")
                written.add(file_name(name))
                write_tb(path.parent / file_name(name), pieces)
        embedded = {name: _base64(data) for name, data in files.items()}
        _write_index(file, description, listed, {"tensors": extras, "files": embedded, "provenance": provenance})


def _listing(name: str, entry: Entry, offset: int, mask_bytes: int) -> dict[str, Any]:
    n, m = entry.pattern or (0, 0)
    shape = entry.matrix if len(entry.shape) > 1 and entry.count else (entry.count, 1)
    place = {"name": name, "offset": offset, "shape": shape, "nm_n": n, "nm_m": m, "dtype": entry.dtype}
    return {**place, "num_weights": entry.count, "num_mask_bytes": mask_bytes}


def _write_index(file: IO[bytes], description: dict[str, Any], listed: list[Any], extension: dict[str, Any]) -> None:
    """Numbers have no exponent and our additions are one string, as the original's parser needs."""
    payload = json.dumps(extension, sort_keys=True).encode()
    config = ",".join(
        f'"{key}":{np.format_float_positional(value, trim="0") if isinstance(value, float) else int(value)}'
        for key in CONFIG_KEYS
        if isinstance(value := description.get(key), int | float)
    )
    index = (
        f'{{"architecture":{json.dumps(description["architecture"])},"config":{{{config}}},'
        f'"tensors":{json.dumps(listed, separators=(",", ":"))},'
        f'"{EXTENSION}":"{hashlib.sha256(payload).hexdigest()}{_base64(payload)}"}}'
    ).encode()
    file.write(index + len(index).to_bytes(4, "little"))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
