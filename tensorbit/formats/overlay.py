"""A model some of whose tensors have other values, in memory."""

from collections.abc import Mapping

import numpy as np

from tensorbit.dtypes import to_stored
from tensorbit.formats.store import Store
from tensorbit.pattern import Array


class Overlay(Store):
    def __init__(self, source: Store) -> None:
        super().__init__(source.path, source.format, source.entries, source.files)
        self.source = source
        self._replaced: dict[str, np.ndarray] = {}

    def replace(self, tensors: Mapping[str, Array]) -> None:
        """Round these fp32 values to their tensors' types. All other tensors are the source's again."""
        self._replaced = {}
        for name, values in tensors.items():
            entry = self.entries[name]
            stored = to_stored(values, entry.dtype)
            self._replaced[name] = stored.reshape(entry.shape)

    def read(self, name: str) -> np.ndarray:
        return self._replaced[name] if name in self._replaced else self.source.read(name)
