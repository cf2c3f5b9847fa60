"""One process's part in a distillation: the loop, its checkpoints and the held-out loss."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorbit.artifacts import digest, write_json
from tensorbit.compress.distill.budget import announce
from tensorbit.compress.distill.checkpoints import Checkpoints
from tensorbit.compress.distill.process_group import Team
from tensorbit.compress.distill.saving import save
from tensorbit.compress.distill.schedule import Schedule, watched
from tensorbit.compress.distill.trainer import Trainer
from tensorbit.errors import TensorbitError, say, warn
from tensorbit.formats.container import Container
from tensorbit.machine import every_page_kept
from tensorbit.matmul import rough_dtype
from tensorbit.models.modality import Modality
from tensorbit.models.network import Network
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.definitions import DistillJobSettings
from tensorbit.progress import Progress
from tensorbit.provenance import WindowsResult
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_tensor, load_windows

CHECKPOINT_SECONDS = 120.0
PAUSE = 30  # between checkpoints, in units of a checkpoint's own time
DIVERGED = 3.0  # times the held-out loss at the start, plus a nat
Tick = Callable[[], object]  # called after each step


def train(job: JobContext[DistillJobSettings], team: Team, tick: Tick = int) -> None:
    start, settings = Container(job.input("start", "model.tbm")), job.settings.settings.as_json()
    text = WindowsResult.read(job.input("windows", "windows.json")).record.as_json()
    stores = start, open_source(job.source)
    student, teacher = (Network(store, team.device, rough_dtype(team.device)) for store in stores)
    held_out = load_tensor(job.input("held out", "windows.part")) if job.has("held out") else None
    seed = job.settings.settings.seed
    unseen, windows = split_windows(load_windows(job), held_out, student.modality, seed, str(text["name"]))
    real = student.modality.token_mask(windows)
    shape = Streamer(teacher, windows[:1]).shape
    length = shape[0] if real is None else int(real.sum()) // len(real)
    schedule = Schedule(job.settings.settings.tokens, length, team.size, job.settings.settings.rate, len(unseen))
    recompute, remember = announce(student, schedule, team, len(windows), math.prod(shape))
    sample = windows[:1].expand(schedule.batch // team.size, *windows.shape[1:])
    run = _Run(job, [settings, text], Trainer(student, teacher, job.plan(), sample, team, recompute), schedule, tick)
    with every_page_kept():
        curve, warnings = run.train(windows, unseen, remember), []
    if (passes := schedule.steps * schedule.batch / len(windows)) > 1.1:
        warnings.append(f"{text['name']} is too short for distill_tokens, so it was read {passes:.1f} times.")
    if not (better := curve[-1][1] is not None and curve[-1][1] <= curve[0][1]):
        cause = "diverged" if _diverged(curve) else "ended with a higher held-out loss than it began with"
        warnings.append(f"Distillation {cause}, so model.tbm holds the one-shot weights. Lower distill_rate.")
    record = {"text": text, "curve": curve, "applied": better, "warnings": warnings}
    provenance = {**start.provenance, "recipe": {**start.provenance["recipe"], "distill": settings}}
    job.confirm_inputs()
    save(run.trainer, job.output / "model.tbm", {**provenance, "distillation": record}, trained=better)
    if team.rank == 0:
        write_json(job.output / "training/speed.json", run.speed)
        for warning in warnings:
            warn(warning)


def split_windows(
    windows: Tensor, held_out: Tensor | None, modality: Modality, seed: int, name: str
) -> tuple[Tensor, Tensor]:
    """The windows that are only watched, and those to train on, shuffled. The evaluation's are in neither."""
    if held_out is not None:
        barred = {modality.trimmed(row).numpy().tobytes() for row in held_out.split(1)}
        windows = windows[[modality.trimmed(row).numpy().tobytes() not in barred for row in windows.split(1)]]
    if len(windows) < 2:
        raise TensorbitError(f"{name} has too little text beside the held-out windows. Give more.")
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))]
    count = min(watched(modality.task), len(windows) // 2)
    return windows[:count], windows[count:]


def _diverged(curve: list[list[Any]]) -> bool:
    return curve[-1][1] is None or curve[-1][1] > DIVERGED * curve[0][1] + 1


class _Run:
    def __init__(self, job: JobContext, identity: Any, trainer: Trainer, schedule: Schedule, tick: Tick) -> None:
        self.trainer, self.team, self.schedule, self.job, self.tick = trainer, trainer.team, schedule, job, tick
        self.checkpoints = Checkpoints(job.output / "training", self.team, digest(identity))
        self.speed = {"tokens": 0, "seconds": 0.0, "checkpoint_seconds": 0.0}

    def train(self, windows: Tensor, watched: Tensor, remember: bool) -> list[list[Any]]:
        """The held-out loss, as pairs of tokens and nats. None stands for one that is not finite."""
        trainer, schedule, tokens = self.trainer, self.schedule, self.schedule.batch * self.schedule.length
        facts = self.checkpoints.restore(trainer.state())
        if facts:
            trainer.publish()
            if self.team.rank == 0:
                say(f"distill: keeping {facts['step']} of {schedule.steps} steps.")
        first, curve = facts.get("step", 0), facts.get("curve") or [[0, trainer.loss(watched)]]
        if not math.isfinite(curve[0][1]):
            raise TensorbitError("The model's logits hold NaN or infinity. Check that it runs in transformers.")
        progress = Progress("distill", schedule.steps * tokens, first * tokens, "tokens")
        due = time.monotonic() + CHECKPOINT_SECONDS
        for step in range(first, schedule.steps):
            began, lesson = time.monotonic(), step % schedule.lessons(len(windows))
            rows = self.team.rows(torch.arange(lesson * schedule.batch, (lesson + 1) * schedule.batch)) % len(windows)
            finite = trainer.step(windows[rows], schedule.rate(step), step, lesson if remember else None)
            self.speed["tokens"] += tokens
            self.speed["seconds"] += time.monotonic() - began
            self.tick()
            if schedule.looks_after(step + 1) or not finite:
                curve.append([(step + 1) * tokens, loss if math.isfinite(loss := trainer.loss(watched)) else None])
                if _diverged(curve):
                    break
            if self.team.rank == 0:
                progress.advance(tokens)
            if step + 1 < schedule.steps and max(self.team.gather(time.monotonic() > due)):
                due = self._checkpoint({"step": step + 1, "curve": curve})
        return curve

    def _checkpoint(self, facts: dict[str, Any]) -> float:
        """Returns when the next is due."""
        began = time.monotonic()
        self.job.confirm_inputs()
        self.job.keep(self.checkpoints.save(self.trainer.state(), facts))
        self.speed["checkpoint_seconds"] += (spent := time.monotonic() - began)
        return time.monotonic() + max(CHECKPOINT_SECONDS, PAUSE * spent)
