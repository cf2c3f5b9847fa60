"""The threads, memory, time and disk that a job asks for, from its stage's cost."""

import shutil
from collections.abc import Collection
from pathlib import Path

from tensorbit.devices import visible_gpus
from tensorbit.errors import TensorbitError
from tensorbit.machine import available_cores
from tensorbit.pipeline.costs import Cost, Workload
from tensorbit.pipeline.definitions import DOWNLOAD, STAGES
from tensorbit.pipeline.graph import Job
from tensorbit.progress import size
from tensorbit.storage import WORK

CLUSTER_THREADS = 8
# Of a slow core, and of a modest card.
CORE_FLOPS = 3e10
GPU_FLOPS = 3e13
# In bytes a second.
CPU_BANDWIDTH = 2e10
GPU_BANDWIDTH = 2e11
DISK_BANDWIDTH = 2e8
PYTHON_MB = 1500  # with torch and transformers
SPARE_MINUTES = 10


def cost(job: Job, work: Workload) -> Cost:
    return STAGES[job.stage].cost(job, work)


def threads(job: Job, work: Workload, cores: int | None) -> int:
    """`cores` is None on a cluster."""
    recipe = work.recipe
    own = cost(job, work)
    if not own.threaded:
        return 1
    if recipe.threads or cores is None:
        return recipe.threads or CLUSTER_THREADS
    side_by_side = 1
    if own.devices and "shard" in job.settings and recipe.device != "cpu":  # a shard on each GPU
        side_by_side = max(1, min(len(visible_gpus()), recipe.shards))
    return max(1, min(cores, available_cores()) // side_by_side)


def memory_mb(job: Job, work: Workload) -> int:
    needed = work.fp32_block + 2 * work.tables + cost(job, work).memory
    return int(PYTHON_MB + needed / 1e6)


def minutes(job: Job, work: Workload, threads: int) -> int:
    own = cost(job, work)
    on_gpu = work.recipe.device == "cuda"
    flops = GPU_FLOPS if on_gpu else CORE_FLOPS * threads
    bandwidth = GPU_BANDWIDTH if on_gpu else CPU_BANDWIDTH
    computing = 2 * own.token_passes * work.weights / flops
    decoding = 1.3 * own.decoding_steps * work.weights / bandwidth
    reading = 3 * work.weights / DISK_BANDWIDTH
    return int(SPARE_MINUTES + (computing + decoding + reading) / 60)


def disk_needed(results: Path, work: Workload, pending: Collection[str]) -> float:
    """The bytes that these jobs have yet to write."""
    needed = 0.0
    for job in map(work.graph.jobs.__getitem__, pending):
        folder = Path(job.folder).with_name("files") if job.stage == DOWNLOAD.name else Path(job.folder)
        written = max(_bytes_in(results / folder), _bytes_in(results / WORK / folder))
        needed += max(0, cost(job, work).disk - written)
    return needed


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*"))


def free_space(results: Path) -> int:
    """On the disk where the results are, or will be."""
    return shutil.disk_usage(next(folder for folder in (results, *results.parents) if folder.exists())).free


def require_space(results: Path, work: Workload, pending: Collection[str]) -> None:
    needed = disk_needed(results, work, pending)
    free = free_space(results)
    if needed > free:
        raise TensorbitError(
            f"The disk is too full: the remaining work needs about {size(needed)} in {results}, and "
            f"{size(free)} is free. Free some space, or set `results` to a larger disk."
        )
