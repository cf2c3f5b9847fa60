"""Steer glibc's allocator. Elsewhere these do nothing."""

import ctypes
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_pages() -> None:
    """Reuse freed activations: fresh pages from the kernel cost as much as the arithmetic."""
    if GLIBC:
        GLIBC.mallopt(TRIM_THRESHOLD, 256 << 20)
        GLIBC.mallopt(MMAP_THRESHOLD, 32 << 20)


def release_freed_pages() -> None:
    """Give the heap's holes back, or they pile up with the number of blocks."""
    if GLIBC:
        GLIBC.malloc_trim(0)
