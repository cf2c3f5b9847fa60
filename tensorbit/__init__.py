"""N:M-sparse models. The public API is `load`, the model that it returns, and `TensorbitError`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tensorbit.errors import TensorbitError

if TYPE_CHECKING:
    from tensorbit.runtime.model import Model

__version__ = "0.1.0"
__all__ = ["TensorbitError", "load"]


def load(path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None) -> Model:
    """Check a container and map it for generation."""
    from tensorbit.runtime.model import load_model

    return load_model(path, device=device, threads=threads)
