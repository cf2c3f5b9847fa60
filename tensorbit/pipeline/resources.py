"""The threads, memory, time and disk that a job asks for, from its stage's cost."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tensorbit.devices import visible_gpus
from tensorbit.errors import TensorbitError
from tensorbit.machine import available_cores
from tensorbit.pipeline.costs import Cost, Workload
from tensorbit.pipeline.definitions import STAGES
from tensorbit.pipeline.graph import Job
from tensorbit.pipeline.making import DOWNLOAD
from tensorbit.progress import size
from tensorbit.storage import WORK

CLUSTER_THREADS = 8
PYTHON_BYTES = 5e8  # with torch and transformers
START_SECONDS = 3  # to import those
DISK_BANDWIDTH = 2e8  # in bytes a second, of a cluster's shared disk
# What a job asks for beyond its estimate.
MEMORY_MARGIN = 1.4
SPARE_MB = 800
SPARE_MINUTES = 10


class Speed(NamedTuple):
    rough_flops: float
    exact_flops: float
    bandwidth: float  # in bytes a second


# A cluster's node is unknown, so its time limit is that of a slow core, or of a modest card, with room to spare.
SLOW_CORE = Speed(1.5e10, 1.5e10, 2e9)
SLOW_GPU = Speed(1.5e13, 1e12, 1e11)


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


def expected_memory(job: Job, work: Workload) -> float:
    return PYTHON_BYTES + cost(job, work).memory


def memory_mb(job: Job, work: Workload) -> int:
    return int(SPARE_MB + MEMORY_MARGIN * expected_memory(job, work) / 1e6)


def expected_seconds(job: Job, work: Workload, speed: Speed) -> float:
    own = cost(job, work)
    pass_flops = 2 * work.weight_count
    computing = pass_flops * (own.rough_passes / speed.rough_flops + own.exact_passes / speed.exact_flops)
    decoding = own.decoding_steps * work.weights / speed.bandwidth
    return (START_SECONDS if own.memory else 1) + computing + decoding


def minutes(job: Job, work: Workload, threads: int) -> int:
    on_gpu = work.recipe.device == "cuda" and cost(job, work).devices
    speed = SLOW_GPU if on_gpu else Speed(*(threads * rate for rate in SLOW_CORE))
    reading = 3 * work.weights / DISK_BANDWIDTH
    return int(SPARE_MINUTES + (expected_seconds(job, work, speed) + reading) / 60)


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
