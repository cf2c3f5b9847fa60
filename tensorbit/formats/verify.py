"""Check a store: checksums, the N:M pattern and finite values."""

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import decode
from tensorbit.encodings.dense import NOT_FINITE, is_finite
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.formats.tb01 import Original

CHUNK = 1 << 22


def require_finite(values: np.ndarray, dtype: str, name: str, label: object) -> None:
    """Saved attention masks may hold infinity, and are exempt."""
    if "mask" not in name and not is_finite(values, dtype):
        raise TensorbitError(f"{name} in {label} {NOT_FINITE}")


def _pattern_holds(store: Original, name: str) -> bool:
    entry, masks = store.entries[name], store.masks(name)
    assert entry.pattern is not None
    m = entry.pattern.m
    for start in range(0, entry.count // m, CHUNK // m):
        stop = min(start + CHUNK // m, entry.count // m)
        used = decode(store.stored(name)[start * m : stop * m], entry.dtype).reshape(-1, m) != 0
        if kernels.check(used.astype(np.int16), entry.pattern, "bf16")[0]:
            return False
        if masks is not None and ((used @ (1 << np.arange(m))) & ~masks[start:stop].astype(np.int64)).any():
            return False
    return True


def verify_store(store: Store) -> None:
    store.check_bytes()
    for name, entry in store.entries.items():
        if isinstance(store, Container):
            fault = None if "mask" in name and not (entry.pattern or entry.bits) else store.encoded(name).fault()
        else:
            require_finite(store.read(name), entry.dtype, name, store.path)
            broken = isinstance(store, Original) and entry.pattern and not _pattern_holds(store, name)
            fault = f"breaks its {entry.pattern} pattern. Prune it again." if broken else None
        if fault:
            raise TensorbitError(f"{name} in {store.path} {fault}")
