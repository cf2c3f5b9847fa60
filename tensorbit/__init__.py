"""Prune and quantize Hugging Face models, and run the result.

The public API is `load`, the model that it returns, `keep_zeros` and `TensorbitError`. Commands start in cli/main.py.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tensorbit.errors import TensorbitError

if TYPE_CHECKING:
    from torch import nn

    from tensorbit.runtime.model import Model

__version__ = "0.1.0"
__all__ = ["TensorbitError", "keep_zeros", "load"]


def load(path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None) -> Model:
    """Check a container and map it for generation."""
    from tensorbit.runtime.model import load_model

    return load_model(path, device=device, threads=threads)


def keep_zeros(model: nn.Module) -> int:
    """Hold the zeros of an export's pruned matrices at 0 under any torch optimizer, and count those matrices."""
    from tensorbit.compress import zeros

    return zeros.keep_zeros(model)
