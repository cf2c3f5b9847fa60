"""numba's compiler, with a cache that cannot go stale."""

import hashlib
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from tensorbit.artifacts import user_cache


@cache
def _cache_folder() -> str:
    """numba notices edits only in a kernel's own file, and races on NFS: key by all sources and by host."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "pattern.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    root = numba.config.CACHE_DIR or user_cache()
    return str(Path(root, "tensorbit", f"{platform.node()}-{digest}"))


class _Cache(FunctionCache):
    """A file that is damaged, or cannot be written, costs only a compilation."""

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *entry: Any) -> None:
        with suppress(Exception):
            super().save_overload(*entry)


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile on first use, release the GIL, and keep the machine code on disk."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
        try:
            with suppress(RuntimeError):  # numba finds no folder that it can write
                # Its other folders would not notice an edit in another file.
                if (kept := _Cache(function)).cache_path.startswith(_cache_folder()):
                    dispatcher._cache = kept
        finally:
            numba.config.CACHE_DIR = previous
        return dispatcher

    return decorate


def helper(function: Callable[..., Any]) -> Any:
    """A small function for kernels to call, which LLVM inlines."""
    return numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})(function)


def routine(function: Callable[..., Any]) -> Any:
    """A larger function for kernels to call, whose sums may be reordered into vectors."""
    return numba.njit(error_model="numpy", fastmath={"contract", "reassoc", "nsz", "arcp"})(function)
