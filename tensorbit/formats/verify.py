"""Check a store: checksums, the N:M pattern and finite values."""

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import PACKABLE, decode
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.formats.tb01 import Original
from tensorbit.pattern import Packed

CHUNK = 1 << 22


def require_finite(values: np.ndarray, dtype: str, name: str, label: object) -> None:
    """Saved attention masks may hold infinity, and are exempt."""
    if "mask" in name or not values.size:
        return
    if dtype in PACKABLE:
        rows = np.ascontiguousarray(values).reshape(len(values) if values.ndim > 1 else 1, -1)
        finite = kernels.check(rows, None, dtype)[1] == 0
    else:
        finite = bool(np.isfinite(values).all())
    if not finite:
        raise TensorbitError(f"{name} in {label} holds NaN or infinity. Start from a sound copy of the model.")


def _positions_valid(packed: Packed) -> bool:
    """Every group names exactly N different places, in rising order."""
    (n, m), words = packed.pattern, packed.positions.view(np.uint32)
    groups, per_word = packed.values.shape[1], 32 // m
    for i in range(min(per_word, groups)):
        codes = words[:, : -(-(groups - i) // per_word)] >> (i * m) & (1 << m) - 1
        if not ((codes & 3) < (codes >> 2) if (n, m) == (2, 4) else np.bitwise_count(codes) == n).all():
            return False
    return True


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
        if isinstance(store, Container) and entry.pattern:
            packed = store.packed(name)
            values, holds = packed.values, _positions_valid(packed)
        else:
            values = store.read(name)
            holds = not (isinstance(store, Original) and entry.pattern) or _pattern_holds(store, name)
        require_finite(values, entry.dtype, name, store.path)
        if not holds:
            raise TensorbitError(f"{name} in {store.path} breaks its {entry.pattern} pattern. Prune it again.")
