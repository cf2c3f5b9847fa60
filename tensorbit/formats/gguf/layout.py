"""Where the rows of a source's matrices lie in a GGUF file that llama.cpp's converter wrote: the *base*.

A matrix's rows are its outputs, as `Entry.matrix` counts them. Experts that share a tensor follow one another.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorbit.dtypes import to_torch
from tensorbit.encodings import Entry
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.formats.gguf.file import GgufFile, GgufWeights
from tensorbit.formats.store import Store

LAYOUT = "layout.arrays"  # the file that holds one


@dataclass(frozen=True)
class Layout:
    sources: list[str]  # the names of the source's tensors
    transposed: list[str]  # those of them that are [inputs, outputs]
    origins: dict[str, np.ndarray]  # for a tensor of the base, int32 [rows, 2]: an index into `sources`, and a row

    def write(self, path: Path) -> None:
        save_arrays(path, self.origins, {"sources": self.sources, "transposed": self.transposed})

    @classmethod
    def read(cls, path: Path) -> "Layout":
        stored = Container(path)
        origins = {name: stored.read(name) for name in stored.entries}
        return cls(stored.provenance["sources"], stored.provenance["transposed"], origins)

    def pieces(self, name: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each source of a base's tensor: the places that it fills there, and its own rows that fill them."""
        indexes, rows = self.origins[name].T
        places = {self.sources[index]: np.flatnonzero(indexes == index) for index in np.unique(indexes)}
        return {source: (own, rows[own]) for source, own in places.items()}

    def sources_of(self, name: str) -> list[str]:
        return [self.sources[index] for index in np.unique(self.origins[name][:, 0])]

    def holders(self) -> dict[str, list[str]]:
        """The base's tensors that hold each source's rows."""
        holders = defaultdict(list)
        for name in self.origins:
            for source in self.sources_of(name):
                holders[source].append(name)
        return dict(holders)

    def entry(self, store: Store, source: str) -> Entry:
        """One that gives the source as a matrix."""
        stored = store.entries[source]
        return Entry(stored.shape, stored.dtype, transposed=source in self.transposed)


class PlacedModel(GgufWeights):
    """A file with the base's layout, under the source's names. What the layout does not place is the source's own."""

    def __init__(self, file: GgufFile, source: Store, layout: Layout) -> None:
        super().__init__(file, source)
        self.layout = layout
        self.holders = layout.holders()
        self.entries = {name: Entry(entry.shape, entry.dtype) for name, entry in source.entries.items()}
        for name in self.holders:  # fp16 holds what any block of integers gives, closely enough
            dtypes = {file.entries[holder].dtype for holder in self.holders[name]}
            self.entries[name] = Entry(self.entries[name].shape, "bf16" if dtypes == {"bf16"} else "fp16")

    def read(self, name: str) -> np.ndarray:
        if name not in self.holders:
            return self.source.read(name)
        entry = self.layout.entry(self, name)
        matrix = np.empty(entry.matrix, np.int16 if entry.dtype == "bf16" else np.float16)
        for holder in self.holders[name]:
            indexes, rows = self.layout.origins[holder].T
            places = np.flatnonzero(indexes == self.layout.sources.index(name))
            values = self.file.matrix_rows(holder, int(places[0]), int(places[-1]) + 1)[places - places[0]]
            if entry.dtype == "fp16":
                values = to_torch(values, self.file.entries[holder].dtype).half().numpy()
            matrix[rows[places]] = values
        return np.ascontiguousarray(entry.from_matrix(matrix))

    def block_size(self, name: str) -> int:
        return self.file.tensors[self.holders[name][0]].block_size if name in self.holders else 1
