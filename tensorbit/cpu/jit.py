"""numba's compiler, with a cache that cannot go stale."""

import hashlib
import platform
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from tensorbit.artifacts import user_cache
from tensorbit.errors import say

Function = Callable[..., Any]
Op = Sequence[int]  # the address of a compiled OpKernel, and then the fields that it reads
NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # for calls from Python or C, and slow to compile
REORDER_SUMS = {"contract", "reassoc", "nsz", "arcp"}


@cache
def _cache_folder() -> str:
    """numba notices edits only in a kernel's own file, and races on NFS: key by all sources and by host."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "pattern.py", here.parent / "rounding_sweep.py"]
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


class _VariantCache(_Cache):
    """A variant's name says all that its closure holds. numba would pickle that, with other bytes in each process."""

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return signature, codegen.magic_tuple()


def _keep_on_disk(compiled: Any, function: Function, cache_type: type[_Cache]) -> None:
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _cache_folder()
    try:
        with suppress(RuntimeError):  # numba finds no folder that it can write
            disk_cache = cache_type(function)
            if disk_cache.cache_path.startswith(_cache_folder()):  # its others would miss an edit in another file
                compiled._cache = disk_cache
    finally:
        numba.config.CACHE_DIR = previous


class _Announcer(event.Listener):
    def __init__(self) -> None:
        self.has_spoken = False

    def on_start(self, _event: event.Event) -> None:
        if not self.has_spoken:
            say("Compiling the kernels that this model needs. They are kept, so later runs start at once.")
        self.has_spoken = True

    def on_end(self, _event: event.Event) -> None:
        pass


def announcing_compilation() -> AbstractContextManager[object]:
    """Within it, the user is told once if any kernel is not on disk yet."""
    return event.install_listener("numba:run_pass", _Announcer())


def _name_variant(function: Function, variant: object) -> None:
    """Files and symbols take a function's name. Two processes that shared one could swap their machine code."""
    function.__qualname__ += "_" + hashlib.sha256(repr(variant).encode()).hexdigest()[:16]


def kernel(variant: object = None, **options: Any) -> Callable[[Function], Any]:
    """Compile on first use, release the GIL, and keep the machine code on disk.

    A closure gives what it was made from as its `variant`.
    """

    def decorate(function: Function) -> Any:
        if variant is not None:
            _name_variant(function, variant)
        dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
        _keep_on_disk(dispatcher, function, _Cache if variant is None else _VariantCache)
        return dispatcher

    return decorate


def helper(function: Function) -> Any:
    """A small function for kernels to call, which LLVM inlines."""
    return numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"}, **NO_WRAPPERS)(function)


def routine(function: Function) -> Any:
    """A larger function for kernels to call, whose sums may be reordered into vectors."""
    return numba.njit(error_model="numpy", fastmath=REORDER_SUMS, **NO_WRAPPERS)(function)


@dataclass(frozen=True)
class OpKernel:
    """The routine for one kind of op. It takes the address of the op's fields, the count of tokens, and a scratch.

    Each is compiled apart when its first op is made, so a model waits only for those that it uses.
    """

    function: Function
    variant: object = None  # what a closure was made from

    @cached_property
    def compiled(self) -> CFunc:
        _name_variant(self.function, self.variant)
        signature = (numba.types.int64,) * 3, numba.types.void
        options = {"error_model": "numpy", "fastmath": REORDER_SUMS, "no_cpython_wrapper": True}
        compiled = CFunc(self.function, signature, locals={}, options=options)
        _keep_on_disk(compiled, self.function, _VariantCache)
        compiled.compile()
        return compiled

    def op(self, fields: Iterable[int]) -> Op:
        return cast(int, self.compiled.address), *fields
