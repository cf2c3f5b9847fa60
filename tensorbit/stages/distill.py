"""Train the one-shot model on the dense model's logits, in this process or in one for each device."""

import json
import os
import shutil
import socket
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from tensorbit.artifacts import read_json, write_json
from tensorbit.compress.distill.process_group import Team
from tensorbit.devices import choose_device
from tensorbit.errors import DiskFull, TensorbitError, explained
from tensorbit.machine import prepare_process
from tensorbit.stages.training import Order, train
from tensorbit.stages.work import Touched, Work


def distill(
    model: Path,
    start: Path,
    windows: Path,
    text: Path,
    container: Path,
    one_shot: Path,
    training: Path,
    settings: dict[str, Any],
    device: str,
    threads: int,
    work: Work,
    held_out: Path | None = None,
) -> None:
    """`one_shot` is a copy of `start`. `training` holds the checkpoints, and at the end the speed."""
    training.mkdir(parents=True, exist_ok=True)
    paths = map(str, (model, start, windows, held_out or "", container, training))
    order = Order(settings, read_json(text)["record"], device, *paths)
    place, devices = choose_device(device).torch(), settings["devices"]
    if place.type == "cuda" and torch.cuda.device_count() < devices:
        raise TensorbitError(f"distill_devices is {devices}. Lower it to the {torch.cuda.device_count()} GPUs here.")
    if devices == 1:
        train(order, Team(place), work)
    else:
        _launch(order, work, max(1, threads // devices))
    shutil.copyfile(start, one_shot)
    work.confirm()
    for path in training.iterdir():
        if path.name != "speed.json":
            path.unlink()


def _launch(order: Order, work: Work, threads: int) -> None:
    """torchrun, from inside this process, which holds the job's lock."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    file, error = Path(order.folder, "order.json"), Path(order.folder, "error.txt")
    error.unlink(missing_ok=True)
    write_json(file, {"order": asdict(order), "work": work.describe(), "threads": threads})
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    try:
        run.main([*loopback, f"--nproc-per-node={order.settings['devices']}", "-m", __name__, str(file)])
    except ChildFailedError:
        work.confirm()
        if not error.exists():
            raise TensorbitError("A training process died, perhaps for want of memory. Run again to go on.") from None
        raise (TensorbitError(error.read_text("utf-8")) if error.stat().st_size else DiskFull()) from None


def _member(file: Path) -> int:
    """One of torchrun's processes."""
    given, rank = json.loads(file.read_bytes()), int(os.environ["RANK"])
    order, parent = Order(**given["order"]), os.getppid()
    prepare_process(given["threads"])
    torch.set_num_threads(given["threads"])
    if (place := choose_device(order.device).torch()).type == "cuda":
        torch.cuda.set_device(place := torch.device("cuda", rank))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    distributed.init_process_group("nccl" if place.type == "cuda" else "gloo")

    def leave_if_orphaned() -> None:
        if os.getppid() != parent:  # after `kill -9`, and the lock is gone with it
            os._exit(1)

    try:
        with explained():
            train(order, Team(place, rank, distributed.get_world_size()), Work.of(given["work"]), leave_if_orphaned)
    except Touched:
        return 1
    except TensorbitError as error:
        file.with_name("error.txt").write_text(str(error), "utf-8")
        return 1
    distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(_member(Path(sys.argv[1])))
