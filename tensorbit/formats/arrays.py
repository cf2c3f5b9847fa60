"""Intermediate arrays, kept as containers with one tensor."""

from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.dtypes import DTYPES
from tensorbit.encodings import Dense, Entry
from tensorbit.formats.container import Container
from tensorbit.formats.writer import write_container
from tensorbit.pattern import Array

_NAMES = {dtype.torch: name for name, dtype in DTYPES.items()}


def save_arrays(path: Path, arrays: dict[str, Array], provenance: dict[str, Any]) -> Path:
    with write_container(path, provenance) as writer:
        for name, array in arrays.items():
            entry = Entry(tuple(array.shape), _NAMES[str(array.dtype).removeprefix("torch.")])
            writer.add(name, Dense.encode(entry, array))
    return path


def save_array(path: Path, array: Array) -> Path:
    return save_arrays(path, {"array": array}, {})


def load_array(path: Path) -> np.ndarray:
    return Container(path).read("array")
