"""Turn a container's integers into those of another runtime, with as little change as that runtime allows.

A matrix is moved exactly if its column factors fold away and the target has a format with all of its levels. That is
always so for a container that was made for the target. Any other matrix is rounded again, at 8 bits.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorbit.dtypes import decode
from tensorbit.encodings import Entry, QuantizedEncoding
from tensorbit.errors import TensorbitError
from tensorbit.export.flattened import with_superblocks
from tensorbit.formats.blueprint import blueprint_of
from tensorbit.formats.store import Store
from tensorbit.number_formats import FLATTENED_SUPERBLOCKS, NumberFormat
from tensorbit.pattern import ceil_div
from tensorbit.planning.file_size import bytes_in_file
from tensorbit.planning.folding import Fold, find_folds
from tensorbit.progress import size
from tensorbit.quantized import Quantized
from tensorbit.scale_schemes import FINEST_FP16
from tensorbit.targets import Target

LARGEST_LEVEL = 127
# Shares of a row's largest weight. A moved matrix differs by the rounding of its scales, to 8 bits at worst.
MOVED_TOLERANCE = 0.005
ROUNDED_TOLERANCE = 0.01
UNDERFLOW = (
    32 * LARGEST_LEVEL * FINEST_FP16
)  # the most that a weight loses where fp16 cannot hold its scale or its step


class Storage(NamedTuple):
    """How the target stores one matrix of integers."""

    number_format: NumberFormat  # with the size of group that the file has
    keeps_levels: bool  # otherwise it is rounded again


class Conversion:
    def __init__(self, store: Store, target: Target, tables: Collection[str]) -> None:
        self.store = store
        self.target = target
        self.tables = tables
        self.blueprint = blueprint_of(store)
        integers = [name for name in store.entries if self._stays_integer(name)]
        self._row_gains: dict[str, np.ndarray] = {}  # the factors that a tensor takes over from the next layer
        self._blurred: set[str] = set()  # matrices with rows that are too small for the target's scales
        self._folded: set[str] = set()  # matrices whose factors are taken over so, or kept by the target itself
        if target.has_factors:
            self._folded.update(integers)
        else:
            for fold in set(find_folds(store, integers).values()):
                self._fold(fold)
        own_storage = {name: self._storage(name) for name in integers}
        self.storage = {name: self._fused_storage(name, own_storage) for name in integers}

    def _stays_integer(self, name: str) -> bool:
        entry = self.store.entries[name]
        if not entry.number_format or not self.target.formats(is_table=name in self.tables):
            return False
        is_held = len(entry.shape) == 2 or self.target.takes_stacks
        return is_held and entry.matrix[1] % self.target.column_multiple == 0

    def _integer(self, name: str) -> QuantizedEncoding:
        encoded = self.store.encoded(name)
        assert isinstance(encoded, QuantizedEncoding)
        return encoded

    def factors(self, name: str) -> np.ndarray:
        columns = self.store.entries[name].matrix[1]
        return decode(self._integer(name).blobs["factors"][:columns], "bf16")

    def _fold(self, fold: Fold) -> None:
        factors, *others = map(self.factors, fold.readers)
        by_row = fold.by_row(factors)
        if all(np.array_equal(factors, other) for other in others) and (by_row == by_row[:, :1]).all():
            self._folded.update(fold.readers)
            gains = np.pad(by_row[:, 0].flatten(), (fold.first_row, 0), constant_values=1)
            self._row_gains |= dict.fromkeys(fold.producers, gains)

    def _storage(self, name: str) -> Storage:
        entry = self.store.entries[name]
        own = entry.number_format
        assert own is not None
        by_width = sorted(self.target.formats(is_table=name in self.tables), key=lambda row: row.bits)
        chosen = None
        if name in self._folded or (self.factors(name) == 1).all():
            same = FLATTENED_SUPERBLOCKS.get(own, own)
            if same.is_decoded and same in (*by_width, *self.target.superblock_formats):
                return Storage(same, keeps_levels=True)
            chosen = next((row for row in by_width if self._holds_levels(row, name)), None)
        number_format = chosen or by_width[-1]
        group_size = min(own.group_size, number_format.group_size) if chosen else number_format.group_size
        group_size = self.target.group_size_of(group_size, entry.matrix[1])
        return Storage(replace(number_format, group_size=group_size), keeps_levels=chosen is not None)

    def _holds_levels(self, row: NumberFormat, name: str) -> bool:
        integer = self._integer(name)
        assert integer.entry.number_format is not None
        if integer.entry.number_format.is_decoded or row.is_decoded:
            return False
        levels = set(integer.entry.number_format.levels)
        if integer.entry.pattern:
            levels.add(0)
        if row.scales.positive and (decode(integer.blobs["scales"], "bf16") < 0).any():
            levels |= {-level for level in levels}  # which take over the scales' signs
        return levels <= set(row.levels)

    def _fused_storage(self, name: str, storage: dict[str, Storage]) -> Storage:
        """Layers that the runtime joins all take the widest format among them, and the smallest groups."""
        fused = [storage[other].number_format for other in self.target.fused_with(name) if other in storage]
        widest = max(fused, key=lambda row: row.bits)
        return Storage(replace(widest, group_size=min(row.group_size for row in fused)), storage[name].keeps_levels)

    def rows(self, name: str) -> Iterator[tuple[Quantized, np.ndarray]]:
        """One of `storage`, a few rows at a time, each with the weights that the runtime must find."""
        integer = self._integer(name)
        storage = self.storage[name]
        gains = self._row_gains.get(name)
        for first, last in integer.chunks(0, integer.entry.matrix[0]):
            own = integer.quantized(first, last)
            if gains is not None:
                own = own.times_rows(gains[first:last])
            if name in self._folded:
                own = replace(own, factors=np.ones_like(own.factors))
            convert = _moved if storage.keeps_levels else _rounded_again
            yield convert(own, storage.number_format), own.weights()

    def require_same(self, name: str, unpacked: np.ndarray, expected: np.ndarray) -> None:
        """`unpacked` is what the format's own library reads from the packed rows. Each row is held to its own size."""
        tolerance = MOVED_TOLERANCE if self.storage[name].keeps_levels else ROUNDED_TOLERANCE
        errors = np.abs(unpacked - expected).max(1)
        allowed = tolerance * np.abs(expected).max(1)
        if (errors <= allowed).all():
            return
        if not (errors <= allowed + UNDERFLOW).all():  # NaN fails it too
            raise TensorbitError(f"The weights of {name} do not survive in this format, so nothing is written.")
        self._blurred.add(name)

    def vector(self, name: str) -> np.ndarray:
        """A norm's weight or a bias in fp32, as transformers has it."""
        values = decode(self.store.read(name), self.store.entries[name].dtype).astype(np.float32)
        if name not in self._row_gains:
            return values
        offset = self.blueprint.norm_offset(name) if self.blueprint else 0
        return (values + offset) * self._row_gains[name] - offset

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
        if self._blurred:
            notes.append(
                f"Some rows of {min(self._blurred)} are too small for the scales of {target.runtime}, and lose "
                f"precision that the verdict does not count. A run with target={target.name} rounds for those scales."
            )
        return notes

    def _is_moved(self, name: str) -> bool:
        storage = self.storage.get(name)
        return (
            storage is not None and storage.keeps_levels and storage.number_format.bits == self.store.entries[name].bits
        )

    def _cost_of(self, changed: list[str]) -> str:
        target = self.target
        growth = 0
        for name in changed:
            entry = self.store.entries[name]
            storage = self.storage.get(name)
            exported = Entry(entry.shape, entry.dtype, number_format=storage.number_format if storage else None)
            growth += bytes_in_file(target, name, exported) - bytes_in_file(target, name, replace(entry, pattern=None))
        floats = sum(name not in self.storage for name in changed)
        counts = {"at 8 bits": len(changed) - floats, "as floats": floats}
        stored = " and ".join(f"{count} {how}" for how, count in counts.items() if count)
        return (
            f"{target.runtime} cannot hold {len(changed)} of this model's matrices as they are. The export stores "
            f"{stored}, which adds {size(max(growth, 0))}. A run with target={target.name} plans for this format."
        )


def _moved(own: Quantized, number_format: NumberFormat) -> Quantized:
    """The same levels, with each scale repeated for the smaller groups."""
    if own.number_format.is_decoded:
        return own
    columns = own.levels.shape[1]
    size = number_format.group_size
    scales = own.scales.repeat(own.number_format.group_size // size, 1)[:, : ceil_div(columns, size)]
    moved = Quantized(number_format, own.levels, scales, own.factors)
    if number_format.has_superblocks:
        return with_superblocks(moved)
    if not number_format.scales.positive:
        return moved
    is_negative = (scales < 0).repeat(size, 1)[:, :columns]
    return replace(moved, levels=np.where(is_negative, -own.levels, own.levels), scales=np.abs(scales))


def _rounded_again(own: Quantized, number_format: NumberFormat) -> Quantized:
    """To the nearest of 8 bits, with the factors taken in."""
    rows, columns = own.levels.shape
    weights = np.pad(own.weights(), ((0, 0), (0, -columns % number_format.group_size)))
    groups = weights.reshape(rows, -1, number_format.group_size)
    scales = np.abs(groups).max(2) / LARGEST_LEVEL
    levels = np.rint(groups / np.where(scales == 0, 1, scales)[..., None]).astype(np.int8).reshape(rows, -1)
    return Quantized(number_format, levels[:, :columns], scales, np.ones_like(own.factors))
