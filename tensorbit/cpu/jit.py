"""numba's compiler, with a cache that cannot go stale."""

import hashlib
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from tensorbit.artifacts import user_cache


@cache
def _cache_folder() -> str:
    """numba notices edits only in a kernel's own file, and races on NFS: key by all sources and by host."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "pattern.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    root = numba.config.CACHE_DIR or user_cache()
    return str(Path(root, "tensorbit", f"{platform.node()}-{digest}"))


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile on first use, release the GIL, and keep the machine code on disk."""

    def decorate(function: Callable[..., Any]) -> Any:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
        try:
            return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        finally:
            numba.config.CACHE_DIR = previous

    return decorate


def helper(function: Callable[..., Any]) -> Any:
    """A small function for kernels to call, which LLVM inlines."""
    return numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})(function)


def routine(function: Callable[..., Any]) -> Any:
    """A larger function for kernels to call, whose sums may be reordered into vectors."""
    return numba.njit(error_model="numpy", fastmath={"contract", "reassoc", "nsz", "arcp"})(function)
