"""Find a source's matrices in a base by their content, row by row.

That follows whatever the converter reordered, split, stacked or transposed, with no code for the architecture.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from networkx.utils import UnionFind

from tensorbit.dtypes import decode, to_torch, torch_dtype
from tensorbit.errors import TensorbitError
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.layout import Layout
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.planning.inventory import BaseFacts, Inventory
from tensorbit.progress import track
from tensorbit.targets import GGUF

SIXTEEN_BITS = ("bf16", "fp16")
LEAST_FOUND = 0.5  # of the weights
HASHED_VALUES = 1 << 22  # at a time
ALIKE = 0.3  # the relative difference of two matrices' column sums, under which one is a fine-tune of the other
SAME_NORM = 1e-3


def locate(base: GgufFile, network: Network, inventory: Inventory) -> Layout:
    """Refuses a base of another model."""
    tied = network.tied_copies()
    tables = [name for name in inventory.tables if name not in tied]
    units = [matrix.tensors for matrix in inventory.matrices] + [[name] for name in tables]
    transposed = [name for matrix in inventory.matrices if matrix.transposed for name in matrix.tensors]
    layout = Layout([name for unit in units for name in unit], transposed, {})
    parts = network.tensor_parts()
    changed_norms: list[bool] = []
    for part in track(range(OUTSIDE, len(network.blocks)), "locate"):
        names = [name for name in base.entries if _part_of(name) == part]
        own = [name for name in network.store.entries if parts[name] == part]
        _Part(base, network, layout, names, own).place()
        changed_norms += _changed_norms(base, names, network, own)
    _keep_whole_units(layout, network, units)

    found = sum(network.store.entries[name].count for name in layout.holders())
    share = found / sum(network.store.entries[name].count for name in layout.sources)
    if share < LEAST_FOUND:
        raise _another_model(base, f"it holds only {share:.0%} of the source's weights")
    if sum(changed_norms) > len(changed_norms) / 2:
        raise _another_model(base, "its norms differ from the source's")
    return layout


def _another_model(base: GgufFile, cause: str) -> TensorbitError:
    return TensorbitError(f"gguf_base: {base.path} is a file of another model: {cause}. Convert this model itself.")


def _part_of(name: str) -> int:
    found = re.match(r"blk\.(\d+)\.", name)
    return int(found[1]) if found else OUTSIDE


class _Part:
    """One block, or what lies outside the blocks, in the base and in the source."""

    def __init__(self, base: GgufFile, network: Network, layout: Layout, names: list[str], own: list[str]) -> None:
        self.base = base
        self.store = network.store
        self.layout = layout
        self.names = [name for name in names if self._may_be_replaced(name)]
        wanted = set(own)
        self.sources = {index: name for index, name in enumerate(layout.sources) if name in wanted}

    def _may_be_replaced(self, name: str) -> bool:
        """The converter keeps in fp32 what llama.cpp must have so, such as a router."""
        entry = self.base.entries[name]
        return entry.dtype in SIXTEEN_BITS and len(entry.shape) > 1 and entry.shape[-1] % GGUF.column_multiple == 0

    def _source_matrix(self, name: str, dtype: str) -> torch.Tensor:
        """As the converter would have rounded it."""
        entry = self.layout.entry(self.store, name)
        return to_torch(entry.to_matrix(self.store.read(name)), entry.dtype).to(torch_dtype(dtype))

    def _base_matrix(self, name: str) -> torch.Tensor:
        entry = self.base.entries[name]
        return to_torch(self.base.matrix_rows(name, 0, entry.matrix[0]), entry.dtype)

    def place(self) -> None:
        kinds = defaultdict(list)
        for name in self.names:
            entry = self.base.entries[name]
            kinds[entry.dtype, entry.shape[-1]].append(name)
        for (dtype, columns), names in kinds.items():
            self._place_alike(names, dtype, columns)

    def _place_alike(self, names: list[str], dtype: str, columns: int) -> None:
        """Tensors of one type and width, whose rows can only come from sources of that width."""
        sources = {
            index: name
            for index, name in self.sources.items()
            if self.layout.entry(self.store, name).matrix[1] == columns
        }
        rows_by_fingerprint = self._rows_by_fingerprint(sources, dtype)
        for name in names:
            fingerprints = _fingerprints(self._base_matrix(name))
            if all(fingerprint in rows_by_fingerprint for fingerprint in fingerprints):
                origins = [_take(rows_by_fingerprint[fingerprint]) for fingerprint in fingerprints]
                self.layout.origins[name] = np.array(origins, np.int32)
            else:
                self._require_unrelated(name, list(sources.values()), dtype)

    def _rows_by_fingerprint(self, sources: dict[int, str], dtype: str) -> dict[int, deque[tuple[int, int]]]:
        """Each row is its source's index, and its own number there."""
        rows: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
        for index, source in sources.items():
            for row, fingerprint in enumerate(_fingerprints(self._source_matrix(source, dtype))):
                rows[fingerprint].append((index, row))
        return rows

    def _require_unrelated(self, name: str, sources: list[str], dtype: str) -> None:
        """Copying a matrix that is almost the source's would mix two fine-tunes. Column sums ignore the rows' order."""
        matrix = self._base_matrix(name)
        sums = matrix.sum(0, dtype=torch.float32)
        for source in sources:
            if self.layout.entry(self.store, source).matrix == tuple(matrix.shape):
                expected = self._source_matrix(source, dtype).sum(0, dtype=torch.float32)
                if (sums - expected).norm() < ALIKE * expected.norm():
                    raise _another_model(self.base, f"its {name} is close to {source}, and not the same")


def _take(rows: deque[tuple[int, int]]) -> tuple[int, int]:
    """Equal rows are handed out in their order. The last also serves a base that has more of them."""
    return rows.popleft() if len(rows) > 1 else rows[0]


def _fingerprints(matrix: torch.Tensor) -> list[int]:
    """A hash of 64 bits for each row of 16-bit numbers."""
    words = matrix.contiguous().view(torch.int64).numpy().view(np.uint64)
    multipliers = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    fingerprints = []
    at_once = max(1, HASHED_VALUES // matrix.shape[1])
    for start in range(0, len(words), at_once):
        mixed = words[start : start + at_once] * multipliers
        mixed ^= mixed >> 32  # so that the highest bits of a word count too
        fingerprints += (mixed * multipliers).sum(1).tolist()
    return fingerprints


def _changed_norms(base: GgufFile, names: list[str], network: Network, own: list[str]) -> Iterator[bool]:
    """For each of the base's norms, whether the source lacks it. The converter may reorder one, or add a constant."""
    store = network.store
    vectors = [decode(store.read(name), store.entries[name].dtype) for name in own if "norm" in name or "ln_" in name]
    for name in names:
        if name.endswith("norm.weight"):
            values = np.sort(decode(base.read(name), base.entries[name].dtype), None)
            spreads = [np.std(values - np.sort(vector, None)) for vector in vectors if vector.size == values.size]
            if spreads:
                yield bool(min(spreads) > SAME_NORM * np.abs(values).mean())


def _keep_whole_units(layout: Layout, network: Network, units: Sequence[Sequence[str]]) -> None:
    """A unit's tensors get one form. Unless all their rows were found, no tensor of the base may take any of them."""
    unit_of = {name: unit for unit in units for name in unit}
    while True:
        found = {name: np.zeros(layout.entry(network.store, name).matrix[0], bool) for name in layout.sources}
        for name in layout.origins:
            for source, (_, rows) in layout.pieces(name).items():
                found[source][rows] = True
        partial = {name for source, rows in found.items() if not rows.all() for name in unit_of[source]}
        dropped = [name for name in layout.origins if partial.intersection(layout.sources_of(name))]
        if not dropped:
            return
        for name in dropped:
            del layout.origins[name]


def base_facts(base: GgufFile, layout: Layout, network: Network, inventory: Inventory) -> BaseFacts:
    """What planning needs to know of a layout."""
    together = UnionFind()
    for matrix in inventory.matrices:
        together.union(*matrix.tensors)
    placed_rows = np.zeros(len(layout.sources), int)
    for name, origins in layout.origins.items():
        together.union(*layout.sources_of(name))
        placed_rows += np.bincount(origins[:, 0], minlength=len(layout.sources))
    copies = {
        name: count / layout.entry(network.store, name).matrix[0]
        for name, count in zip(layout.sources, placed_rows.tolist(), strict=True)
        if count
    }
    return BaseFacts(
        copies=copies,
        groups={name: together[name] for name in copies},
        other_bytes=base.file_bytes - sum(map(base.stored_bytes, layout.origins)),
    )
