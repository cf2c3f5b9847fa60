"""Intermediate arrays, such as windows of tokens, kept in containers."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorbit.dtypes import DTYPES
from tensorbit.encodings import Dense, Entry
from tensorbit.formats.container import Container
from tensorbit.formats.writer import write_container
from tensorbit.pattern import Array

_DTYPE_BY_TORCH_NAME = {dtype.torch: name for name, dtype in DTYPES.items()}


def save_arrays(path: Path, arrays: dict[str, Array], provenance: Mapping[str, object]) -> Path:
    with write_container(path, dict(provenance)) as writer:
        for name, array in arrays.items():
            dtype = _DTYPE_BY_TORCH_NAME[str(array.dtype).removeprefix("torch.")]
            writer.add(name, Dense.encode(Entry(tuple(array.shape), dtype), array))
    return path


def save_array(path: Path, array: Array) -> Path:
    return save_arrays(path, {"array": array}, {})


def load_array(path: Path) -> np.ndarray:
    return Container(path).read("array")
