"""Run one job: under its lock, on its own GPU, ending with its receipt."""

import gc
import importlib
import logging
import os
import platform
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from tensorbit.artifacts import stamp, try_lock, wait_for_lock
from tensorbit.cpu.heap import keep_freed_pages
from tensorbit.errors import LOG, TensorbitError, explained, say
from tensorbit.pipeline.audit import LOCK, pending_jobs
from tensorbit.pipeline.jobs import Job, drop_receipt, is_done, issue_receipt
from tensorbit.pipeline.resources import computes, visible_gpus
from tensorbit.pipeline.session import ERROR
from tensorbit.pipeline.task import Task


def execute(task: Task) -> None:
    """Does nothing if the job is done, so a twin that a killed controller left behind is harmless."""
    began = time.monotonic()
    with explained(), wait_for_lock(task.out / LOCK):
        if is_done(task.results, task.job):
            return
        drop_receipt(task.results, task.job.folder)
        for leftover in task.out.glob(".*.partial"):
            leftover.unlink()
        _require_unchanged(task)
        files = importlib.import_module(f"tensorbit.stages.{task.job.stage}").run(task)
        _require_unchanged(task)
        issue_receipt(task.results, task.job, files, seconds=time.monotonic() - began, peak_bytes=peak_bytes())


def execute_in_order(jobs: dict[str, Job], wanted: list[str], results: Path, threads: int) -> None:
    """Bring the `wanted` jobs up to date in this process, without Snakemake."""
    needed = set(wanted)
    for job in reversed(jobs.values()):
        if job.folder in needed:
            needed |= {*job.needs.values(), *job.after}
    needed &= pending_jobs(results, jobs)
    for folder, job in jobs.items():
        if folder in needed:
            execute(Task(job, results, threads))


def _require_unchanged(task: Task) -> None:
    """Work on files that changed after they were hashed would be filed under the wrong digest."""
    for name, then in task.job.place["stamps"].items():
        if not Path(name).is_file() or stamp(Path(name))[:2] != then[:2]:
            for progress in task.out.glob("*.part"):
                progress.unlink()
            raise TensorbitError(f"{name} changed during the run. Run the same command again.")


def peak_bytes() -> int:
    """This process's peak resident memory. On Linux, getrusage would count its parent's at the fork."""
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def claim_gpu(results: Path) -> IO[bytes] | None:
    """On a machine with GPUs, wait for one that no other job of these results is using."""
    gpus = visible_gpus()
    while gpus:
        for index, name in enumerate(gpus):
            if lock := try_lock(results / f".gpu-{platform.node()}-{index}"):
                os.environ["CUDA_VISIBLE_DEVICES"] = name
                return lock
        time.sleep(0.5)
    return None


def prepare_process(threads: int) -> None:
    """Call before torch and numba are imported."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[name] = str(threads)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    gc.set_threshold(100_000)  # importing transformers would start thousands of collections
    keep_freed_pages()


def run_for_snakemake(order: dict[str, Any], threads: int, marker: str, log: str) -> None:
    task = Task(Job(**order["job"]), Path(order["results"]), threads, order["cluster"])
    prepare_process(threads)
    shared_machine = computes(task.job) and task.job.place["device"] != "cpu" and not task.cluster
    try:
        with explained():
            LOG.addHandler(logging.FileHandler(log, encoding="utf-8"))
            gpu = claim_gpu(task.results) if shared_machine else None
            execute(task)
            (task.out / ERROR).unlink(missing_ok=True)
            Path(marker).touch()
            del gpu
    except TensorbitError as error:
        LOG.warning("error: %s", error)
        try:
            (task.out / ERROR).write_text(str(error), "utf-8")  # the controller prints it last
        except OSError:
            say(f"error: {error}")
        sys.exit(1)
    gc.freeze()  # or the interpreter spends a second collecting on its way out
