"""This process on this machine: the cores and memory that it may use, its threads and its allocator."""

import ctypes
import gc
import math
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
DEFAULT_MMAP_MAX = 65536
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
SPINS = 2000  # before an idle OpenMP thread sleeps. Its default of 300,000 starves a thread that shares its core.


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version of the hierarchy."""
    with suppress(OSError):
        for _, names, path in (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()):
            if not names or controller in names.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / (controller if names else "") / part for part in (own, *own.parents))


def _words(group: Path, *files: str) -> list[str]:
    return [word for file in files if (group / file).is_file() for word in (group / file).read_text().split()]


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory() -> int:
    """Bytes. Cached files count as free."""
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        match _words(group, "memory.max", "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                counts = dict(zip(*[iter(_words(group, "memory.stat"))] * 2, strict=True))
                free = min(free, int(limit) - sum(int(counts.get(key, 0)) for key in ("anon", "total_rss", "shmem")))
    return free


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


def prepare_process(threads: int) -> None:
    """Call before torch and numba are imported."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[name] = str(threads)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    gc.set_threshold(100_000)  # importing transformers would start thousands of collections
    keep_freed_pages()


def peak_bytes() -> int:
    """This process's peak resident memory. On Linux, getrusage would count its parent's at the fork."""
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
