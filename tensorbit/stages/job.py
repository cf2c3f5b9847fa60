"""Run a rule's job: under its lock, on its own GPU, in the work folder, ending with its receipt."""

import faulthandler
import logging
import os
import platform
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from tensorbit.artifacts import holding, link, stamp, try_lock, wait_for_lock
from tensorbit.devices import visible_gpus
from tensorbit.errors import LOG, DiskFull, TensorbitError, explained, first_line
from tensorbit.machine import peak_bytes
from tensorbit.pipeline import events, integrity
from tensorbit.pipeline.events import State
from tensorbit.pipeline.integrity import RECEIPT
from tensorbit.pipeline.request import RuleRequest, Watched
from tensorbit.progress import as_step
from tensorbit.stages.context import JobContext
from tensorbit.storage import WORK, Folder, open_results


def run_rule(snakemake: Any) -> int:
    """`snakemake` is the object that Snakemake gives a script. Returns the exit status."""
    run = RuleRun(snakemake)
    log_file = Path(snakemake.log[0])
    with _logging_to(log_file):
        try:
            with explained():
                log_file.touch()
                with holding(wait_for_lock(run.work.root / f"{run.job.folder}.lock")), run.announced():
                    run.produce()
        except KeyboardInterrupt:
            run.announce(State.INTERRUPTED)
        except DiskFull:
            run.announce(State.DISK_FULL)
        except TensorbitError as error:
            run.announce(State.FAILED, str(error))
        except Exception as error:
            LOG.warning("%s", traceback.format_exc())
            cause = f"{type(error).__name__}: {first_line(error)}"
            run.announce(State.FAILED, f"{run.job.stage} failed: {cause}. {log_file} has the details.")
        else:
            return 0
    return 1


@contextmanager
def _logging_to(file: Path) -> Iterator[None]:
    logging.raiseExceptions = False  # the disk may be full
    handler = logging.FileHandler(file, encoding="utf-8", delay=True)
    LOG.addHandler(handler)
    try:
        yield
    finally:
        LOG.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class RuleRun:
    """Files are named by their paths under the results."""

    def __init__(self, snakemake: Any) -> None:
        self.rule = RuleRequest.model_validate(snakemake.params.job)
        self.job = self.rule.request.job
        self.results = open_results(self.rule.results, Path(self.rule.copies))
        self.work = Folder(self.results.root / WORK)
        self.threads = snakemake.threads
        self.inputs = [os.path.relpath(path, self.rule.rule_prefix) for path in snakemake.input]
        self.outputs = [os.path.relpath(path, self.rule.rule_prefix) for path in snakemake.output]

    def announce(self, state: State, message: str = "") -> None:
        if message:
            LOG.warning("error: %s", message)
        with suppress(OSError):  # the controller finds a full disk itself
            events.announce(self.results, self.job.folder, state, message)

    @contextmanager
    def announced(self) -> Iterator[None]:
        """Tell the controller that the job runs, and where it was if it crashes."""
        events.announce(self.results, self.job.folder, State.RUNNING)
        with events.event_file(self.results, self.job.folder, State.RUNNING).open("a") as crash_report:
            faulthandler.enable(crash_report)
            try:
                yield
            finally:
                faulthandler.disable()
        events.forget(self.results, self.job.folder)

    def produce(self) -> None:
        """If the work folder has all the files, only link them. So a twin from a killed controller is harmless."""
        began = time.monotonic()
        for output in self.outputs:
            for name in self.results.names(f"{WORK}/{output}"):
                self.results.fetch(name)  # what another machine finished
        origin = integrity.current_origin(self.results, self.job)
        receipt = integrity.read_receipt(self.work, self.job.folder)
        if receipt and not receipt.is_from(origin, self.rule.request.model):
            integrity.drop_work(self.results, self.outputs)
            receipt = None
        if receipt is None or not integrity.is_sound(self.work, receipt):
            for leftover in (self.work.root / self.job.folder).glob(".*.tmp"):
                leftover.unlink()
            self.call_stage()
            seconds = time.monotonic() - began
            integrity.issue_receipt(self.work, self.job.folder, self._files(), origin, seconds, peak_bytes())
        for name in (*self._files(), f"{self.job.folder}/{RECEIPT}"):
            link(self.work.root / name, self.results.root / name)

    def _files(self) -> list[str]:
        """What the job has written in the work folder."""
        names = [name for output in self.outputs for name in self.work.names(output)]
        return [name for name in names if not name.endswith((f"/{RECEIPT}", ".tmp"))]

    def call_stage(self) -> None:
        gpus = claim_gpus(self.work.root, self.rule.gpus) if self.rule.gpus else []
        output = self.work.root / self.job.folder
        with as_step(events.assigned_step(self.results, self.job.folder)):
            JobContext(self.rule.request, self.results, output, self.threads, self._watched()).run()
        for gpu in gpus:
            gpu.release()

    def _watched(self) -> dict[Path, Watched]:
        """The files that this job reads, and no others."""
        watched = {Path(path): before for path, before in self.rule.request.user_files.items()}
        declared = tuple(f"{name}/" for name in self.inputs)
        for folder in set(self.job.reads.values()):
            receipt = integrity.read_receipt(self.results, folder)
            if receipt is None:
                continue
            for name, sha256 in receipt.files.items():
                if f"{name}/".startswith(declared):
                    watched[self.results.root / name] = Watched(list(stamp(self.results.fetch(name))), sha256)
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
