"""Write a safetensors file one tensor at a time. The library's own writer holds all of them in memory."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tensorbit.dtypes import DTYPES
from tensorbit.encodings import Entry

ALIGNMENT = 8


def write_safetensors(path: Path, entries: Mapping[str, Entry], arrays: Iterable[np.ndarray]) -> None:
    """`arrays` gives the values of each of `entries`, in their order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, entry in entries.items():
        stop = start + entry.dense_bytes
        header[name] = {"dtype": DTYPES[entry.dtype].safetensors, "shape": entry.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry, array in zip(entries.values(), arrays, strict=True):
            assert array.nbytes == entry.dense_bytes
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
