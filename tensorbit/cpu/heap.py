"""Steer glibc's allocator. Elsewhere these do nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
DEFAULT_MMAP_MAX = 65536
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_pages() -> None:
    """Reuse freed activations: fresh pages from the kernel cost as much as the arithmetic."""
    if GLIBC:
        GLIBC.mallopt(TRIM_THRESHOLD, 256 << 20)
        GLIBC.mallopt(MMAP_THRESHOLD, 32 << 20)


@contextmanager
def every_page_kept() -> Iterator[None]:
    """For a loop whose every round needs the same gigabytes again."""
    if GLIBC:
        GLIBC.mallopt(TRIM_THRESHOLD, -1)
        GLIBC.mallopt(MMAP_MAX, 0)
    try:
        yield
    finally:
        if GLIBC:
            GLIBC.mallopt(MMAP_MAX, DEFAULT_MMAP_MAX)
        keep_freed_pages()


def release_freed_pages() -> None:
    """Give the heap's holes back, or they pile up with the number of blocks."""
    if GLIBC:
        GLIBC.malloc_trim(0)
