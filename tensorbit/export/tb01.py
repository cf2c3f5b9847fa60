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
    """The original container, in fp32, the only type that the original runner loads."""
    path = path / "model.tbm" if path.is_dir() else path
    require_apart(path, [store])
    require_replaceable(path, store, force)
    if len(store.entries) > ORIGINAL_TENSOR_LIMIT:
        warn(f"The original runner loads {ORIGINAL_TENSOR_LIMIT} tensors at most; this has {len(store.entries)}.")

    def tensors() -> Iterator[tuple[str, Entry, np.ndarray]]:
        for name, entry in store.entries.items():
            plain = replace(entry, number_format=None, transposed=entry.transposed and bool(entry.pattern))
            widened = replace(plain, dtype="fp32") if DTYPES[entry.dtype].infinity else plain
            yield name, widened, decode(store.read(name), entry.dtype)

    files = {name: read() for name, read in store.files.items()}
    write_tbm(path, tensors(), original_config(store.json("config.json")), files, store.provenance)
