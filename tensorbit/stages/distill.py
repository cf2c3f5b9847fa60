"""Train the one-shot model on the dense model's logits, in this process or in one for each device."""

import os
import shutil
import socket
import sys
from pathlib import Path

import torch
from torch import distributed

from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.devices import choose_device
from tensorbit.errors import DiskFull, TensorbitError, explained
from tensorbit.machine import prepare_process
from tensorbit.pipeline.making import DistillJobSettings
from tensorbit.pipeline.request import JobRequest, Watched
from tensorbit.records import Record
from tensorbit.stages.context import JobContext, Touched
from tensorbit.stages.training import SPEED_FILE, TRAINING_FOLDER, train
from tensorbit.storage import open_results

ERROR_FILE = "error.txt"  # in which a worker leaves its message for the launcher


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
    """Write the trained model.tbm, and beside it one-shot.tbm, a copy of the model that training started from."""
    folder = job.output / TRAINING_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    device = choose_device(job.device).torch()
    devices = job.settings.settings.devices
    if device.type == "cuda" and torch.cuda.device_count() < devices:
        raise TensorbitError(f"distill_devices is {devices}. Lower it to the {torch.cuda.device_count()} GPUs here.")
    if devices == 1:
        train(job, ProcessGroup(device))
    else:
        _launch_workers(job, devices)
    shutil.copyfile(job.input("start", "model.tbm"), job.output / "one-shot.tbm")
    job.confirm_inputs()
    for path in folder.iterdir():
        if path.name != SPEED_FILE:
            path.unlink()


def _launch_workers(job: JobContext[DistillJobSettings], devices: int) -> None:
    """Run torchrun from inside this process, which holds the job's lock."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    threads = max(1, job.threads // devices)
    job_file = job.output / TRAINING_FOLDER / "job.json"
    error_file = job_file.with_name(ERROR_FILE)
    error_file.unlink(missing_ok=True)
    TrainingJob(
        request=job.request,
        results=job.results.address,
        copies=job.results.copies,
        output=job.output,
        threads=threads,
        watched=job.watched,
    ).write(job_file)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    try:
        torchrun.main([*loopback, f"--nproc-per-node={devices}", "-m", __name__, str(job_file)])
    except ChildFailedError:
        job.confirm_inputs()
        if not error_file.exists():
            raise TensorbitError("A training process died, perhaps for want of memory. Run again to go on.") from None
        message = error_file.read_text("utf-8")
        if not message:  # the worker had no room to write it
            raise DiskFull from None
        raise TensorbitError(message) from None


def _run_worker(job_file: Path) -> int:
    """Train as one of torchrun's processes, and return its exit status."""
    job = TrainingJob.read(job_file).context()
    rank = int(os.environ["RANK"])
    launcher = os.getppid()
    prepare_process(job.threads)
    torch.set_num_threads(job.threads)
    device = choose_device(job.device).torch()
    if device.type == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    def exit_if_orphaned() -> None:
        if os.getppid() != launcher:  # it got `kill -9`, and the job's lock is gone with it
            os._exit(1)

    try:
        with explained():
            train(job, ProcessGroup(device, rank, distributed.get_world_size()), after_step=exit_if_orphaned)
    except Touched:
        return 1
    except TensorbitError as error:
        job_file.with_name(ERROR_FILE).write_text(str(error), "utf-8")
        return 1
    distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(_run_worker(Path(sys.argv[1])))
