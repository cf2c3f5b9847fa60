"""Turn a container's integers into those of another runtime, with as little change as that runtime allows.

A matrix is moved exactly if its column factors fold away and the target has a format with all of its levels. That is
always so for a container that was made for the target. Any other matrix is rounded again, at 8 bits.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorbit.dtypes import decode
from tensorbit.encodings import Entry, Integer
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.number_formats import NumberFormat
from tensorbit.pattern import ceil_div
from tensorbit.planning.file_size import bytes_in_file
from tensorbit.planning.folding import Fold, find_folds
from tensorbit.progress import size
from tensorbit.targets import Target

LARGEST_LEVEL = 127
# Shares of the largest weight. A moved matrix differs by the rounding of its scales, to 8 bits at worst.
MOVED_TOLERANCE = 0.005
ROUNDED_TOLERANCE = 0.01
SUPERBLOCK_TOLERANCE = 0.03  # the step of small weights is subnormal in fp16, so it has fewer bits


class Layout(NamedTuple):
    """How the target stores one matrix of integers."""

    number_format: NumberFormat
    group_size: int
    keeps_levels: bool  # otherwise it is rounded again


class Rows(NamedTuple):
    """Some rows of a matrix, ready to be packed."""

    tensor: str
    levels: np.ndarray  # int8 [rows, columns]
    scales: np.ndarray  # fp32 [rows, groups]
    expected: np.ndarray  # the weights that the runtime must find
    tolerance: float

    def require_same(self, unpacked: np.ndarray) -> None:
        """`unpacked` is what the format's own library reads from the packed rows."""
        allowed = self.tolerance * np.abs(self.expected).max()
        if not np.abs(unpacked - self.expected).max() <= allowed:  # NaN fails it too
            raise TensorbitError(f"The weights of {self.tensor} do not survive in this format, so nothing is written.")


class Conversion:
    def __init__(self, store: Store, target: Target, tables: Collection[str]) -> None:
        self.store = store
        self.target = target
        self.tables = tables
        integers = [name for name in store.entries if self._stays_integer(name)]
        self._row_gains: dict[str, np.ndarray] = {}  # the factors that a tensor takes over from the next layer
        self._folded: set[str] = set()  # matrices whose factors are taken over so, or kept by the target itself
        if target.has_factors:
            self._folded.update(integers)
        else:
            for fold in set(find_folds(store, integers).values()):
                self._fold(fold)
        own_layouts = {name: self._layout(name) for name in integers}
        self.layouts = {name: self._fused_layout(name, own_layouts) for name in integers}

    def _stays_integer(self, name: str) -> bool:
        entry = self.store.entries[name]
        if not entry.number_format or not self.target.formats(is_table=name in self.tables):
            return False
        return len(entry.shape) == 2 and entry.matrix[1] % self.target.column_multiple == 0

    def _integer(self, name: str) -> Integer:
        encoded = self.store.encoded(name)
        assert isinstance(encoded, Integer)
        return encoded

    def factors(self, name: str) -> np.ndarray:
        columns = self.store.entries[name].matrix[1]
        return decode(self._integer(name).blobs["factors"][:columns], "bf16")

    def _fold(self, fold: Fold) -> None:
        factors, *others = map(self.factors, fold.readers)
        by_row = fold.by_row(factors)
        if all(np.array_equal(factors, other) for other in others) and (by_row == by_row[:, :1]).all():
            self._folded.update(fold.readers)
            self._row_gains |= dict.fromkeys(fold.producers, by_row[:, 0].flatten())

    def _layout(self, name: str) -> Layout:
        entry = self.store.entries[name]
        own = entry.number_format
        assert own is not None
        by_width = sorted(self.target.formats(is_table=name in self.tables), key=lambda row: row.bits)
        chosen = None
        if name in self._folded or (self.factors(name) == 1).all():
            candidates = [own] if own in self.target.superblock_formats else by_width
            chosen = next((row for row in candidates if self._holds_levels(row, name)), None)
        number_format = chosen or by_width[-1]
        group_size = self.target.group_size_of(min(own.group_size, number_format.group_size), entry.matrix[1])
        return Layout(number_format, group_size, keeps_levels=chosen is not None)

    def _holds_levels(self, row: NumberFormat, name: str) -> bool:
        integer = self._integer(name)
        assert integer.entry.number_format is not None
        levels = set(integer.entry.number_format.levels)
        if integer.entry.pattern:
            levels.add(0)
        if row.positive_scales and (decode(integer.blobs["scales"], "bf16") < 0).any():
            levels |= {-level for level in levels}  # which take over the scales' signs
        return levels <= set(row.levels)

    def _fused_layout(self, name: str, layouts: dict[str, Layout]) -> Layout:
        """Layers that the runtime joins all take the widest format among them, and the shortest group."""
        fused = [layouts[other] for other in self.target.fused_with(name) if other in layouts]
        widest = max((layout.number_format for layout in fused), key=lambda row: row.bits)
        return Layout(widest, min(layout.group_size for layout in fused), layouts[name].keeps_levels)

    def rows(self, name: str) -> Iterator[Rows]:
        """One of `layouts`, a few rows at a time."""
        integer = self._integer(name)
        layout = self.layouts[name]
        count = integer.entry.matrix[0]
        gains = self._row_gains.get(name, np.ones(count, np.float32))[:, None]
        for first, last in integer.chunks(0, count):
            expected = integer.exact(first, last) * gains[first:last]
            if name in self._folded:
                expected /= self.factors(name)
            if layout.keeps_levels:
                levels, scales = _moved(integer, first, last, layout)
                tolerance = SUPERBLOCK_TOLERANCE if layout.number_format.superblock_bytes else MOVED_TOLERANCE
                yield Rows(name, levels, scales * gains[first:last], expected, tolerance)
            else:
                yield Rows(name, *_rounded_again(expected, layout.group_size), expected, ROUNDED_TOLERANCE)

    def vector(self, name: str) -> np.ndarray:
        """A norm's weight or a bias, in fp32."""
        values = decode(self.store.read(name), self.store.entries[name].dtype).astype(np.float32)
        return values * self._row_gains.get(name, np.float32(1))

    def takes_factors(self, name: str) -> bool:
        return name in self._row_gains

    def notes(self) -> list[str]:
        target = self.target
        entries = self.store.entries
        notes = []
        if any(entry.pattern for entry in entries.values()):
            notes.append(
                f"Pruned weights are exported as zeros, which gain neither size nor speed in {target.runtime}. "
                "Unless you need the pattern, sparsity=none loses less."
            )
        if changed := [name for name, entry in entries.items() if entry.bits and not self._is_moved(name)]:
            notes.append(self._cost_of(changed))
        return notes

    def _is_moved(self, name: str) -> bool:
        layout = self.layouts.get(name)
        return layout is not None and layout.keeps_levels and layout.number_format.bits == self.store.entries[name].bits

    def _cost_of(self, changed: list[str]) -> str:
        target = self.target
        growth = 0
        for name in changed:
            entry = self.store.entries[name]
            layout = self.layouts.get(name)
            exported = Entry(entry.shape, entry.dtype, number_format=layout.number_format if layout else None)
            growth += bytes_in_file(target, name, exported) - bytes_in_file(target, name, replace(entry, pattern=None))
        floats = sum(name not in self.layouts for name in changed)
        counts = {"at 8 bits": len(changed) - floats, "as floats": floats}
        stored = " and ".join(f"{count} {how}" for how, count in counts.items() if count)
        return (
            f"{target.runtime} cannot hold {len(changed)} of this model's matrices as they are. The export stores "
            f"{stored}, which adds {size(max(growth, 0))}. A run with target={target.name} plans for this format."
        )


def _moved(integer: Integer, first: int, last: int, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The same levels, with each scale repeated for the shorter groups."""
    assert integer.entry.number_format is not None
    levels, scale_bits, _ = integer.parts(first, last)
    columns = levels.shape[1]
    repeats = integer.entry.number_format.group_size // layout.group_size
    scales = decode(scale_bits, "bf16").repeat(repeats, 1)[:, : ceil_div(columns, layout.group_size)]
    if not layout.number_format.positive_scales:
        return levels, scales
    is_negative = (scales < 0).repeat(layout.group_size, 1)[:, :columns]
    return np.where(is_negative, -levels, levels), np.abs(scales)


def _rounded_again(weights: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """To the nearest of 8 bits. Only targets whose rows are whole groups need it."""
    groups = weights.reshape(len(weights), -1, group_size)
    scales = np.abs(groups).max(2) / LARGEST_LEVEL
    levels = np.rint(groups / np.where(scales == 0, 1, scales)[..., None])
    return levels.astype(np.int8).reshape(weights.shape), scales
