"""How many cores and how much memory this process may use. In a container or a Slurm job, that is not the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
