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

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# The parameters of glibc's mallopt.
TRIM_THRESHOLD = -1
MMAP_THRESHOLD = -3
MMAP_MAX = -4
DEFAULT_MMAP_MAX = 65536
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
MOST_WIDENED_BYTES = 2 << 30  # a CPU does not keep a larger model in fp32, but widens each weight as it reads it
SPINS = 2000  # before an idle OpenMP thread sleeps. Its default of 300,000 starves a thread that shares its core.


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version of the hierarchy."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # version 2 has one tree for all
                root = CGROUPS
            elif controller in controllers.split(","):
                root = CGROUPS / controller
            else:
                continue
            group = Path(path.lstrip("/"))
            yield from (root / ancestor for ancestor in (group, *group.parents))


def _words(group: Path, *files: str) -> list[str]:
    """The words in those of a group's files that exist."""
    paths = [group / file for file in files]
    return [word for path in paths if path.is_file() for word in path.read_text().split()]


def _used_memory(group: Path) -> int:
    words = _words(group, "memory.stat")  # each line is a name and a number
    counts = dict(zip(words[0::2], words[1::2], strict=True))
    return sum(int(counts.get(key, 0)) for key in ("anon", "total_rss", "shmem"))


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory() -> int:
    """The bytes that this process could still take. Cached files count as free."""
    free = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        match _words(group, "memory.max", "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                free = min(free, int(limit) - _used_memory(group))
    return free


def keep_freed_pages() -> None:
    """Reuse freed activations: fresh pages from the kernel cost as much as the arithmetic."""
    if GLIBC:
        GLIBC.mallopt(TRIM_THRESHOLD, 256 << 20)
        GLIBC.mallopt(MMAP_THRESHOLD, 32 << 20)


@contextmanager
def every_page_kept() -> Iterator[None]:
    """Give no page back, during a loop whose every round needs the same gigabytes again."""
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
    """Give the heap's holes back, or they pile up with the number of blocks or batches."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def prepare_process(threads: int) -> None:
    """Set the threads and the allocator. Call it before torch and numba are imported."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[name] = str(threads)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torch then asks Linux for huge pages. Small ones cost a seventh of a large model's pruning in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.set_threshold(100_000)  # importing transformers would start thousands of collections
    keep_freed_pages()


def peak_bytes() -> int:
    """This process's peak resident memory. On Linux, getrusage would count its parent's at the fork."""
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return 1024 * int(line.split()[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
