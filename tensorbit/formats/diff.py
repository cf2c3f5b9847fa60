"""Compare two stores tensor by tensor, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorbit.dtypes import decode
from tensorbit.formats.store import Store

CHUNK = 1 << 21  # values held at once


@dataclass
class Difference:
    """How one tensor compares. Another dtype alone does not make it differ."""

    name: str
    same: bool = False
    missing_from: str | None = None
    shapes: list[list[int]] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    differing: int = 0
    not_a_number: int = 0
    first_index: list[int] | None = None
    largest_error: float | None = None  # among finite differences
    mask_agreement: float | None = None  # the share of places where both are zero, or neither


def compare(a: Store, b: Store, tolerance: float) -> Iterator[Difference]:
    if a.path.suffix == b.path.suffix == ".tb":  # lone tensors, whose names are only their files'
        yield _compare(a, next(iter(a.entries)), b, next(iter(b.entries)), tolerance)
        return
    for name in sorted({*a.entries, *b.entries}):
        if name in a.entries and name in b.entries:
            yield _compare(a, name, b, name, tolerance)
        else:
            yield Difference(name, missing_from="B" if name in a.entries else "A")


def _compare(a: Store, name: str, b: Store, other: str, tolerance: float) -> Difference:
    ours, theirs = a.entries[name], b.entries[other]
    result = Difference(name, shapes=[list(ours.shape), list(theirs.shape)], dtypes=[ours.dtype, theirs.dtype])
    if ours.count != theirs.count or not (ours.shape == theirs.shape or name in a.flat or other in b.flat):
        return result
    shape = (theirs if name in a.flat else ours).shape or (1,)
    row = ours.count // max(shape[0], 1)
    step, agreeing, result.largest_error = max(1, CHUNK // max(row, 1)) * max(row, 1), 0, 0.0
    for start in range(0, ours.count, step):
        x, y = _values(a, name, start, start + step), _values(b, other, start, start + step)
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.where(x == y, 0, np.abs(x.astype(np.float64) - y))
        wrong = ~(error <= tolerance)
        if x.dtype.kind == y.dtype.kind == "i" and tolerance < 1:  # beyond 2^53, floats merge integers
            wrong = x != y
        if result.first_index is None and wrong.any():
            result.first_index = [int(i) for i in np.unravel_index(start + int(wrong.argmax()), shape)]
        result.differing += int(wrong.sum())
        result.not_a_number += int(np.isnan(error).sum())
        result.largest_error = max(result.largest_error, float(error.max(initial=0, where=np.isfinite(error))))
        agreeing += int(((x == 0) == (y == 0)).sum())
    result.same, result.mask_agreement = result.differing == 0, agreeing / ours.count if ours.count else 1.0
    return result


def _values(store: Store, name: str, start: int, stop: int) -> np.ndarray:
    """Flat positions `start` to `stop`, which fall on whole rows."""
    entry = store.entries[name]
    row = entry.count // entry.shape[0] if entry.shape else 0
    stored = store.rows(name, start // row, stop // row) if row else store.read(name)
    return decode(stored.reshape(-1), entry.dtype)
