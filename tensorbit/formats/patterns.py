"""Find the N:M pattern of tensors that a plain checkpoint stores with their zeros."""

from dataclasses import replace

import numpy as np

from tensorbit.dtypes import PACKABLE, decode
from tensorbit.encodings import Entry
from tensorbit.formats.store import Store
from tensorbit.pattern import MAX_M, Pattern

SAMPLE = 4 * MAX_M  # rows that a pattern is guessed from; all rows must then hold it
CHUNK = 1 << 22
LEAST_GROUPS = 16  # fewer could hold a pattern by chance


def find_patterns(store: Store) -> None:
    """Mark the entries. Only a pattern that loses nothing when packed is taken."""
    for name, entry in store.entries.items():
        if entry.pattern is None and entry.dtype in PACKABLE and len(entry.shape) >= 2 and entry.count:
            store.entries[name] = _pruned(store, name) or entry


def _used(store: Store, name: str, start: int, stop: int) -> np.ndarray:
    return decode(store.rows(name, start, stop), store.entries[name].dtype) != 0


def _counts(used: np.ndarray, m: int, transposed: bool) -> np.ndarray:
    return (used.reshape(-1, m, used.shape[-1]) if transposed else used.reshape(-1, m)).sum(1)


def _pruned(store: Store, name: str) -> Entry | None:
    entry = store.entries[name]
    row = entry.count // entry.shape[0]
    sample = _used(store, name, 0, SAMPLE if len(entry.shape) == 2 else 1)
    if sample.mean() > (MAX_M - 0.9) / MAX_M:
        return None
    candidates: list[tuple[Pattern, bool]] = []
    for transposed in (False, True):
        for m in (m for m in range(2, MAX_M + 1) if entry.shape[-2 if transposed else -1] % m == 0):
            counts = _counts(sample[..., : sample.shape[-2] // m * m, :] if transposed else sample, m, transposed)
            n = int(counts.max(initial=0))
            if counts.size >= LEAST_GROUPS and 0 < n < m and (counts == n).mean() > 0.5:
                candidates.append((Pattern(n, m), transposed))
    # 2:4 is also 4:8, and the narrower pattern says more.
    for (n, m), transposed in sorted(candidates, key=lambda found: (found[0].n / found[0].m, found[0].m)):
        step = max(1, CHUNK // row // m) * m
        parts = (_used(store, name, start, start + step) for start in range(0, entry.shape[0], step))
        if all(_counts(part, m, transposed).max() <= n for part in parts):
            return replace(entry, pattern=Pattern(n, m), transposed=transposed)
    return None
