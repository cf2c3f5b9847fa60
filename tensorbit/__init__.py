"""Prune and quantize Hugging Face models, and run the result.

The public API is `run` and `load`, what they return, `keep_zeros` and `TensorbitError`. Commands start in cli/main.py.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorbit.errors import TensorbitError

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import nn

    from tensorbit.driver.results import Estimate, Result
    from tensorbit.runtime.model import Model

__version__ = "0.1.0"
__all__ = ["TensorbitError", "keep_zeros", "load", "run"]


def run(
    *,
    configfile: str | os.PathLike[str] | None = None,
    cores: int | None = None,
    dry_run: bool = False,
    flags: Sequence[str] = (),
    **settings: Any,
) -> Result | DataFrame | Estimate | None:
    """Compress a model, as `tensorbit run` does. The settings are the config's keys, and `flags` are Snakemake's.

    Returns a `Result`, or for a sweep a DataFrame with one in each row, or for a dry run an `Estimate`.
    A missed gate raises nothing: `passed` says so. Bad input and any failure raise a TensorbitError.
    """
    from tensorbit.driver import running

    words = list(flags)
    if configfile is not None:
        words += ["--configfile", os.fspath(configfile)]
    if cores is not None:
        words += ["--cores", str(cores)]
    if dry_run:
        words.append("--dry-run")
    return running.run(words, settings)


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    draft: str | os.PathLike[str] | None = None,
) -> Model:
    """Check a container and map it for generation.

    `draft` is a smaller model that guesses its tokens. Without one they are guessed from the text, and with "none" not.
    """
    from tensorbit.runtime.model import load_model

    return load_model(path, device=device, threads=threads, draft=draft)


def keep_zeros(model: nn.Module) -> int:
    """Hold the zeros of an export's pruned matrices at 0 under any torch optimizer, and count those matrices."""
    from tensorbit.compress import zeros

    return zeros.keep_zeros(model)
