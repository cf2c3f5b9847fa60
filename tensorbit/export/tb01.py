"""Export the original Tensorbit's container."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorbit.dtypes import DTYPES, decode
from tensorbit.encodings import Entry
from tensorbit.errors import warn
from tensorbit.formats.overwriting import require_apart, require_replaceable
from tensorbit.formats.store import Store
from tensorbit.formats.tb01_writer import original_config, write_tbm

ORIGINAL_TENSOR_LIMIT = 512


def export_tb01(store: Store, path: Path, force: bool = False) -> None:
    if path.is_dir():
        path = path / "model.tbm"
    require_apart(path, [store])
    require_replaceable(path, store, force)
    if len(store.entries) > ORIGINAL_TENSOR_LIMIT:
        warn(f"The original runner loads {ORIGINAL_TENSOR_LIMIT} tensors at most; this has {len(store.entries)}.")
    files = {name: read() for name, read in store.files.items()}
    write_tbm(path, _fp32_tensors(store), original_config(store.json("config.json")), files, store.provenance)


def _fp32_tensors(store: Store) -> Iterator[tuple[str, Entry, np.ndarray]]:
    """The original runner loads no other type of float."""
    for name, entry in store.entries.items():
        is_float = bool(DTYPES[entry.dtype].infinity)
        exported = replace(
            entry,
            dtype="fp32" if is_float else entry.dtype,
            number_format=None,
            transposed=entry.transposed and bool(entry.pattern),
        )
        yield name, exported, decode(store.read(name), entry.dtype)
