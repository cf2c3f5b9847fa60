"""Run a rule's stage: under its lock, on its own GPU, in the work folder, ending with its receipt."""

import importlib
import inspect
import logging
import os
import platform
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from tensorbit.artifacts import holding, link, stamp, try_lock, wait_for_lock
from tensorbit.devices import visible_gpus
from tensorbit.errors import LOG, DiskFull, TensorbitError, explained, first_line
from tensorbit.machine import peak_bytes
from tensorbit.pipeline import integrity
from tensorbit.pipeline.integrity import RECEIPT
from tensorbit.pipeline.keys import Job
from tensorbit.stages.work import Work
from tensorbit.storage import WORK, Folder, as_given, open_results

DISK_FULL = 75  # an exit status, for when not even the message can be written


def run_rule(rule: Any) -> int:
    """`rule` is the object that Snakemake gives a script. Returns the exit status."""
    order = rule.params.job
    job, results = Job(**order["job"]), open_results(order["results"], Path(order["copies"]))
    logging.raiseExceptions, log = False, logging.FileHandler(rule.log[0], encoding="utf-8", delay=True)
    LOG.addHandler(log)
    try:
        with explained():
            Path(rule.log[0]).touch()
            with holding(wait_for_lock(results.root / WORK / f"{job.folder}.lock")):
                _produce(rule, job, results)
        return 0
    except KeyboardInterrupt:
        return 130
    except DiskFull:
        return DISK_FULL
    except Exception as error:
        message = str(error)
        if not isinstance(error, TensorbitError):
            LOG.warning("%s", traceback.format_exc())
            message = f"{job.stage} failed: {type(error).__name__}: {first_line(error)}. {rule.log[0]} has the details."
        LOG.warning("error: %s", message)
        integrity.error_file(results, job.folder).write_text(message, "utf-8", "backslashreplace")
        return 1
    finally:
        LOG.removeHandler(log)
        with suppress(OSError):
            log.close()


def _produce(rule: Any, job: Job, results: Folder) -> None:
    """Only links files if the work folder has them all, so a twin that a killed controller left is harmless."""
    began, work, facts = time.monotonic(), Folder(results.root / WORK), integrity.expected(results, job)
    outputs = [_name(rule, path) for path in rule.output]
    for name in (name for output in outputs for name in results.names(f"{WORK}/{output}")):
        results.fetch(name)  # what another machine finished

    def files() -> list[str]:
        found = [name for output in outputs for name in work.names(output)]
        return [name for name in found if not name.endswith((f"/{RECEIPT}", ".tmp"))]

    receipt = integrity.read_receipt(work, job.folder)
    if receipt and not integrity.is_current(receipt, facts):
        integrity.drop_work(results, outputs)
    if not integrity.is_current(receipt, facts) or any(integrity.unsound(work, receipt)):
        for leftover in (work.root / job.folder).glob(".*.tmp"):
            leftover.unlink()
        _call_stage(rule, job, results)
        measured = {"seconds": time.monotonic() - began, "peak_bytes": peak_bytes()}
        integrity.issue_receipt(work, job.folder, files(), facts | measured)
    for name in (*files(), f"{job.folder}/{RECEIPT}"):
        link(work.root / name, results.root / name)


def _call_stage(rule: Any, job: Job, results: Folder) -> None:
    """The stage's arguments are the rule's named inputs, outputs and params."""
    order = rule.params.job
    gpus = claim_gpus(results.root / WORK, order["gpus"]) if order["gpus"] else []
    work = Work(_watched(rule, job, results), results)
    stage = getattr(importlib.import_module(f"tensorbit.stages.{job.stage}"), job.stage)
    given = _paths(rule.input, as_given) | _paths(rule.output, lambda path: results.root / WORK / _name(rule, path))
    given |= {**dict(rule.params.items()), "threads": rule.threads, "work": work}
    wanted = inspect.signature(stage).parameters  # an input that it does not name only has to come first
    work.run(lambda: stage(**{key: value for key, value in given.items() if key in wanted}))
    for gpu in gpus:
        gpu.release()


def _name(rule: Any, path: str) -> str:
    return os.path.relpath(path, rule.params.job["seen"])


def _paths(files: Any, place: Callable[[str], Path]) -> dict[str, Any]:
    return {
        key: place(item) if isinstance(item, str) else list(map(place, item)) for key, item in files.items() if item
    }


def _watched(rule: Any, job: Job, results: Folder) -> dict[Path, tuple[list[int], str]]:
    """The files that this job reads, and no others."""
    watched = {Path(path): (then, sha256) for path, (then, sha256) in rule.params.job["own"].items()}
    declared = tuple(f"{_name(rule, path)}/" for path in rule.input)
    for folder in {*job.needs.values(), *job.after.values()}:
        for name, sha256 in integrity.read_receipt(results, folder).get("files", {}).items():
            if f"{name}/".startswith(declared):
                watched[results.root / name] = stamp(results.fetch(name)), sha256
    return watched


def claim_gpus(locks: Path, count: int = 1) -> list[BaseFileLock]:
    """On a machine with GPUs, wait for some that no other job of these results is using. It takes all or none."""
    gpus = visible_gpus()
    while gpus:
        held: dict[str, BaseFileLock] = {}
        for index, name in enumerate(gpus):
            if lock := try_lock(locks / f"gpu-{platform.node()}-{index}.lock"):
                held[name] = lock
            if len(held) == min(count, len(gpus)):
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(held)
                return list(held.values())
        for lock in held.values():
            lock.release()
        time.sleep(0.5)
    return []
