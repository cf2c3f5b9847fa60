"""Find the N:M pattern of tensors that a plain checkpoint stores with their zeros."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorbit.dtypes import PACKABLE, decode
from tensorbit.formats.store import Store
from tensorbit.pattern import MAX_M, Pattern

SAMPLE_ROWS = 4 * MAX_M  # a pattern is guessed from these, and all rows must then hold it
CHUNK = 1 << 22  # values held at once
MIN_GROUPS = 16  # fewer could hold a pattern by chance
MAX_DENSITY = (MAX_M - 0.9) / MAX_M  # a little above that of the densest pattern


class Candidate(NamedTuple):
    pattern: Pattern
    transposed: bool  # its groups run down the columns


def find_patterns(store: Store) -> None:
    """Give each entry the pattern that its zeros follow. Only a pattern that loses nothing when packed is taken."""
    for name, entry in store.entries.items():
        if entry.pattern or entry.dtype not in PACKABLE or len(entry.shape) < 2 or not entry.count:
            continue
        for candidate in _candidates(store, name):
            if _holds_throughout(store, name, candidate):
                store.entries[name] = replace(entry, pattern=candidate.pattern, transposed=candidate.transposed)
                break


def _candidates(store: Store, name: str) -> list[Candidate]:
    """List the patterns that most groups of the first rows fill exactly, the sparsest first."""
    shape = store.entries[name].shape
    sample = _nonzero(store, name, 0, SAMPLE_ROWS if len(shape) == 2 else 1)
    if sample.mean() > MAX_DENSITY:
        return []
    candidates = []
    for transposed, inputs in ((False, shape[-1]), (True, shape[-2])):
        for m in range(2, MAX_M + 1):
            if inputs % m:
                continue
            whole_groups = sample[..., : sample.shape[-2] // m * m, :] if transposed else sample
            counts = _group_counts(whole_groups, m, transposed)
            n = int(counts.max(initial=0))
            if counts.size >= MIN_GROUPS and 0 < n < m and (counts == n).mean() > 0.5:
                candidates.append(Candidate(Pattern(n, m), transposed))
    # 2:4 is also 4:8, and the narrower pattern says more.
    return sorted(candidates, key=lambda candidate: (candidate.pattern.n / candidate.pattern.m, candidate.pattern.m))


def _holds_throughout(store: Store, name: str, candidate: Candidate) -> bool:
    entry = store.entries[name]
    n, m = candidate.pattern
    row_size = entry.count // entry.shape[0]
    step = max(1, CHUNK // row_size // m) * m
    for start in range(0, entry.shape[0], step):
        nonzero = _nonzero(store, name, start, start + step)
        if _group_counts(nonzero, m, candidate.transposed).max() > n:
            return False
    return True


def _nonzero(store: Store, name: str, start: int, stop: int) -> np.ndarray:
    return decode(store.rows(name, start, stop), store.entries[name].dtype) != 0


def _group_counts(nonzero: np.ndarray, m: int, transposed: bool) -> np.ndarray:
    groups = nonzero.reshape(-1, m, nonzero.shape[-1]) if transposed else nonzero.reshape(-1, m)
    return groups.sum(1)
