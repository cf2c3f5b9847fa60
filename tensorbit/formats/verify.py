"""Check a store: checksums, the N:M pattern and finite values."""

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import decode
from tensorbit.encodings.dense import NOT_FINITE, is_finite
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.formats.tb01 import Original, mask_bits

CHUNK = 1 << 22  # values held at once


def require_finite(values: np.ndarray, dtype: str, name: str, label: object) -> None:
    """Refuse NaN and infinity, except in a saved attention mask, which may hold infinity."""
    if "mask" not in name and not is_finite(values, dtype):
        raise TensorbitError(f"{name} in {label} {NOT_FINITE}")


def verify_store(store: Store) -> None:
    """Raise at the first tensor that is damaged."""
    store.check_bytes()
    for name, entry in store.entries.items():
        if isinstance(store, Container):
            is_attention_mask = "mask" in name and not (entry.pattern or entry.bits)
            if not is_attention_mask and (fault := store.encoded(name).fault()):
                raise TensorbitError(f"{name} in {store.path} {fault}")
            continue
        require_finite(store.read(name), entry.dtype, name, store.path)
        if isinstance(store, Original) and entry.pattern and not _pattern_holds(store, name):
            raise TensorbitError(f"{name} in {store.path} breaks its {entry.pattern} pattern. Prune it again.")


def _pattern_holds(store: Original, name: str) -> bool:
    """Whether each group has at most N non-zeros, and none of them outside its stored mask."""
    entry = store.entries[name]
    assert entry.pattern is not None
    masks = store.masks(name)
    m = entry.pattern.m
    groups = entry.count // m
    for start in range(0, groups, CHUNK // m):
        stop = min(start + CHUNK // m, groups)
        nonzero = decode(store.stored(name)[start * m : stop * m], entry.dtype).reshape(-1, m) != 0
        crowded, _ = kernels.check(nonzero.astype(np.int16), entry.pattern, "bf16")
        if crowded:
            return False
        if masks is not None:
            outside_mask = mask_bits(nonzero) & ~masks[start:stop].astype(np.int64)
            if outside_mask.any():
                return False
    return True
