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


def compare(first: Store, second: Store, tolerance: float) -> Iterator[Difference]:
    """Yield a result for each tensor of either store. The results call `first` A, and `second` B."""
    if first.path.suffix == second.path.suffix == ".tb":  # lone tensors, whose names are only their files'
        yield _compare_tensors(first, next(iter(first.entries)), second, next(iter(second.entries)), tolerance)
        return
    for name in sorted({*first.entries, *second.entries}):
        if name not in first.entries:
            yield Difference(name, missing_from="A")
        elif name not in second.entries:
            yield Difference(name, missing_from="B")
        else:
            yield _compare_tensors(first, name, second, name, tolerance)


def _compare_tensors(first: Store, first_name: str, second: Store, second_name: str, tolerance: float) -> Difference:
    first_entry = first.entries[first_name]
    second_entry = second.entries[second_name]
    result = Difference(
        first_name,
        shapes=[list(first_entry.shape), list(second_entry.shape)],
        dtypes=[first_entry.dtype, second_entry.dtype],
    )
    count = first_entry.count
    shape_unknown = first_name in first.flat or second_name in second.flat
    if count != second_entry.count or not (shape_unknown or first_entry.shape == second_entry.shape):
        return result

    shaped_entry = second_entry if first_name in first.flat else first_entry
    shape = shaped_entry.shape or (1,)
    row_size = count // shape[0] if count else 1
    step = max(1, CHUNK // row_size) * row_size
    agreeing = 0
    largest_error = 0.0
    for start in range(0, count, step):
        first_values = _flat_values(first, first_name, start, start + step)
        second_values = _flat_values(second, second_name, start, start + step)
        error, differs = _errors(first_values, second_values, tolerance)
        if result.first_index is None and differs.any():
            position = start + int(differs.argmax())
            result.first_index = [int(index) for index in np.unravel_index(position, shape)]
        result.differing += int(differs.sum())
        result.not_a_number += int(np.isnan(error).sum())
        largest_error = max(largest_error, float(error.max(initial=0, where=np.isfinite(error))))
        agreeing += int(((first_values == 0) == (second_values == 0)).sum())
    result.same = result.differing == 0
    result.largest_error = largest_error
    result.mask_agreement = agreeing / count if count else 1.0
    return result


def _errors(first: np.ndarray, second: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Give the absolute differences, and whether each is beyond the tolerance. NaN always is."""
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.where(first == second, 0, np.abs(first.astype(np.float64) - second))
    if first.dtype.kind == second.dtype.kind == "i" and tolerance < 1:  # beyond 2^53, floats merge integers
        return error, first != second
    return error, ~(error <= tolerance)


def _flat_values(store: Store, name: str, start: int, stop: int) -> np.ndarray:
    """Read the flat positions from `start` to `stop`, which fall on whole rows."""
    entry = store.entries[name]
    row_size = entry.count // entry.shape[0] if entry.shape else 0
    stored = store.rows(name, start // row_size, stop // row_size) if row_size else store.read(name)
    return decode(stored.reshape(-1), entry.dtype)
