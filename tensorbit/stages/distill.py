"""Train the one-shot model on the dense model's logits, in this process or in one for each device."""

import os
import shutil
import socket
import sys
from pathlib import Path

import torch
from torch import distributed

from tensorbit.compress.distill.process_group import Team
from tensorbit.devices import choose_device
from tensorbit.errors import DiskFull, TensorbitError, explained
from tensorbit.machine import prepare_process
from tensorbit.pipeline.definitions import DistillJobSettings
from tensorbit.pipeline.request import JobRequest, Watched
from tensorbit.records import Record
from tensorbit.stages.context import JobContext, Touched
from tensorbit.stages.training import train
from tensorbit.storage import open_results


class TrainingJob(Record):
    """A job's context, for the processes that torchrun starts."""

    request: JobRequest
    results: str
    copies: Path
    output: Path
    threads: int
    watched: dict[Path, Watched]

    def context(self) -> JobContext[DistillJobSettings]:
        results = open_results(self.results, self.copies)
        return JobContext(self.request, results, self.output, self.threads, self.watched)


def distill(job: JobContext[DistillJobSettings]) -> None:
    """one-shot.tbm is a copy of the start. training/ holds the checkpoints, and at the end the speed."""
    training = job.output / "training"
    training.mkdir(parents=True, exist_ok=True)
    place, devices = choose_device(job.device).torch(), job.settings.settings.devices
    if place.type == "cuda" and torch.cuda.device_count() < devices:
        raise TensorbitError(f"distill_devices is {devices}. Lower it to the {torch.cuda.device_count()} GPUs here.")
    if devices == 1:
        train(job, Team(place))
    else:
        _launch(job, devices, max(1, job.threads // devices))
    shutil.copyfile(job.input("start", "model.tbm"), job.output / "one-shot.tbm")
    job.confirm_inputs()
    for path in training.iterdir():
        if path.name != "speed.json":
            path.unlink()


def _launch(job: JobContext[DistillJobSettings], devices: int, threads: int) -> None:
    """torchrun, from inside this process, which holds the job's lock."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    file, error = job.output / "training/job.json", job.output / "training/error.txt"
    error.unlink(missing_ok=True)
    TrainingJob(
        request=job.request,
        results=job.results.address,
        copies=job.results.copies,
        output=job.output,
        threads=threads,
        watched=job.watched,
    ).write(file)
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    try:
        run.main([*loopback, f"--nproc-per-node={devices}", "-m", __name__, str(file)])
    except ChildFailedError:
        job.confirm_inputs()
        if not error.exists():
            raise TensorbitError("A training process died, perhaps for want of memory. Run again to go on.") from None
        raise (TensorbitError(error.read_text("utf-8")) if error.stat().st_size else DiskFull()) from None


def _member(file: Path) -> int:
    """One of torchrun's processes."""
    job, rank, parent = TrainingJob.read(file).context(), int(os.environ["RANK"]), os.getppid()
    prepare_process(job.threads)
    torch.set_num_threads(job.threads)
    if (place := choose_device(job.device).torch()).type == "cuda":
        torch.cuda.set_device(place := torch.device("cuda", rank))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    distributed.init_process_group("nccl" if place.type == "cuda" else "gloo")

    def leave_if_orphaned() -> None:
        if os.getppid() != parent:  # after `kill -9`, and the lock is gone with it
            os._exit(1)

    try:
        with explained():
            train(job, Team(place, rank, distributed.get_world_size()), leave_if_orphaned)
    except Touched:
        return 1
    except TensorbitError as error:
        file.with_name("error.txt").write_text(str(error), "utf-8")
        return 1
    distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(_member(Path(sys.argv[1])))
