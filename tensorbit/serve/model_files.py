"""Notice that someone has written over the files that are being served."""

import os
from collections.abc import Iterable
from pathlib import Path

from tensorbit.serve.limits import APIError


class ModelFiles:
    """Holds each file open, so that one which is only renamed, replaced by a rename or deleted stays as it was."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._descriptors = [os.open(path, os.O_RDONLY) for path in paths]
        self._at_start = self._stamps()

    def _stamps(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(os.fstat, self._descriptors)]

    def require_unchanged(self) -> None:
        if self._stamps() != self._at_start:
            message = "The model's file has changed since the server opened it. Start the server again."
            raise APIError(503, f"{message} To replace a model, rename a new file over it.", code="model_changed")
