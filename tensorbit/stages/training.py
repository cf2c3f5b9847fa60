"""One process's part in a distillation: the loop, its checkpoints and the held-out loss."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorbit.artifacts import digest
from tensorbit.compress.distill.budget import choose_budget
from tensorbit.compress.distill.checkpoints import Checkpoints, LossCurve
from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.compress.distill.saving import save_model
from tensorbit.compress.distill.schedule import Schedule, validation_size
from tensorbit.compress.distill.trainer import Trainer
from tensorbit.errors import TensorbitError, say, warn
from tensorbit.formats.container import Container
from tensorbit.machine import every_page_kept
from tensorbit.matmul import rough_dtype
from tensorbit.models.modality import Modality
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.making import DistillJobSettings
from tensorbit.progress import Progress
from tensorbit.provenance import Distillation, Provenance, WindowFacts, WindowsResult
from tensorbit.records import Record
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_tensor, load_windows

TRAINING_FOLDER = "training"  # in the job's own: the checkpoints, and at the end only SPEED_FILE
SPEED_FILE = "speed.json"
CHECKPOINT_SECONDS = 120.0
PAUSE = 30  # between checkpoints, in units of a checkpoint's own time
DIVERGED = 3.0  # times the held-out loss at the start, plus a nat
MAX_SILENT_EPOCHS = 1.1  # a text that is read more often gets a warning


class TrainingSpeed(Record):
    """What speed.json holds. It counts only the steps since the run last resumed."""

    tokens: int
    seconds: float  # in steps
    checkpoint_seconds: float


def train(
    job: JobContext[DistillJobSettings], group: ProcessGroup, after_step: Callable[[], None] | None = None
) -> None:
    """Train from the latest checkpoint, or else from the one-shot model, and write model.tbm."""
    settings = job.settings.settings
    text = WindowsResult.read(job.input("windows", "windows.json")).record
    one_shot = Container(job.input("start", "model.tbm"))
    precision = rough_dtype(group.device)
    student = Network(one_shot, group.device, precision)
    teacher = Network(job.open_source(), group.device, precision)

    evaluation = load_tensor(job.input("held out", "windows.part")) if job.has("held out") else None
    validation, samples = split_windows(load_windows(job), evaluation, student.modality, settings.seed, text.name)
    max_length, width = Streamer(teacher, samples[:1]).shape
    token_mask = student.modality.token_mask(samples)
    mean_length = max_length if token_mask is None else int(token_mask.sum()) // len(samples)
    schedule = Schedule(settings.tokens, mean_length, group.size, settings.rate, len(validation))
    budget = choose_budget(student, schedule, group, len(samples), max_length * width)

    example_batch = samples[:1].expand(schedule.batch_size // group.size, *samples.shape[1:])
    trainer = Trainer(student, teacher, job.plan().tensors, example_batch, group, budget.recompute)
    identity = digest([settings.as_json(), text.as_json()])
    checkpoints = Checkpoints(job.output / TRAINING_FOLDER, group, identity)
    loop = _TrainingLoop(job, trainer, schedule, checkpoints, samples, validation, budget.cache_teacher, after_step)
    with every_page_kept():
        curve = loop.run()

    distillation = _judge(curve, text, epochs=schedule.steps * schedule.batch_size / len(samples))
    provenance = Provenance.model_validate(one_shot.provenance)
    provenance = provenance.replace(recipe=provenance.recipe.replace(distill=settings), distillation=distillation)
    job.confirm_inputs()
    save_model(trainer, job.output / "model.tbm", provenance, use_trained=distillation.applied)
    if group.rank == 0:
        loop.speed().write(job.output / TRAINING_FOLDER / SPEED_FILE)
        for warning in distillation.warnings:
            warn(warning)


def split_windows(
    windows: Tensor, evaluation: Tensor | None, modality: Modality, seed: int, text_name: str
) -> tuple[Tensor, Tensor]:
    """Return the windows to validate on and those to train on, shuffled. The evaluation's are in neither."""

    def contents(samples: Tensor) -> list[bytes]:
        return [modality.trimmed(sample).numpy().tobytes() for sample in samples.split(1)]

    if evaluation is not None:
        excluded = set(contents(evaluation))
        windows = windows[[content not in excluded for content in contents(windows)]]
    if len(windows) < 2:
        raise TensorbitError(f"{text_name} has too little text beside the held-out windows. Give more.")
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))]
    count = min(validation_size(modality.task), len(windows) // 2)
    return windows[:count], windows[count:]


def _first_and_last_loss(curve: LossCurve) -> tuple[float, float]:
    """Return infinity for a loss that was not finite."""
    first, last = (math.inf if loss is None else loss for _, loss in (curve[0], curve[-1]))
    return first, last


def _diverged(curve: LossCurve) -> bool:
    first, last = _first_and_last_loss(curve)
    return last > DIVERGED * first + 1


def _judge(curve: LossCurve, text: WindowFacts, epochs: float) -> Distillation:
    """Decide whether the trained weights are used, and what the user is warned of."""
    warnings = []
    if epochs > MAX_SILENT_EPOCHS:
        warnings.append(f"{text.name} is too short for distill_tokens, so it was read {epochs:.1f} times.")
    first, last = _first_and_last_loss(curve)
    applied = last <= first
    if not applied:
        cause = "diverged" if _diverged(curve) else "ended with a higher held-out loss than it began with"
        warnings.append(f"Distillation {cause}, so model.tbm holds the one-shot weights. Lower distill_rate.")
    return Distillation(text=text, curve=curve, applied=applied, warnings=warnings)


@dataclass
class _TrainingLoop:
    job: JobContext[DistillJobSettings]
    trainer: Trainer
    schedule: Schedule
    checkpoints: Checkpoints
    samples: Tensor
    validation: Tensor
    cache_teacher: bool
    after_step: Callable[[], None] | None
    tokens_trained: int = 0
    step_seconds: float = 0.0
    checkpoint_seconds: float = 0.0

    def run(self) -> LossCurve:
        """Take the steps that are left, unless the loss diverges."""
        schedule = self.schedule
        group = self.trainer.group
        first_step, curve = self._resume()
        tokens = schedule.step_tokens
        progress = Progress("distill", schedule.steps * tokens, first_step * tokens, "tokens")
        checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        for step in range(first_step, schedule.steps):
            finite = self._step(step)
            if self.after_step:
                self.after_step()
            steps_done = step + 1
            if schedule.validates_after(steps_done) or not finite:
                curve.append((steps_done * tokens, self._validation_loss()))
                if _diverged(curve):
                    break
            if group.rank == 0:
                progress.advance(tokens)
            # All the processes save the same step, as soon as it is time for any of them.
            if steps_done < schedule.steps and any(group.gather(time.monotonic() > checkpoint_due)):
                checkpoint_due = self._save_checkpoint(steps_done, curve)
        return curve

    def speed(self) -> TrainingSpeed:
        return TrainingSpeed(
            tokens=self.tokens_trained, seconds=self.step_seconds, checkpoint_seconds=self.checkpoint_seconds
        )

    def _resume(self) -> tuple[int, LossCurve]:
        """Restore the latest checkpoint if there is one, and return the steps that are done and their curve."""
        facts = self.checkpoints.restore(self.trainer.state())
        if facts is None:
            loss = self._validation_loss()
            if loss is None:
                raise TensorbitError("The model's logits hold NaN or infinity. Check that it runs in transformers.")
            return 0, [(0, loss)]
        self.trainer.refresh_parameters()
        if self.trainer.group.rank == 0:
            say(f"distill: keeping {facts.step} of {self.schedule.steps} steps.")
        return facts.step, list(facts.curve)

    def _step(self, step: int) -> bool:
        """Train on the step's batch, and return whether the gradients were finite."""
        began = time.monotonic()
        schedule = self.schedule
        batch_index = step % schedule.steps_per_epoch(len(self.samples))
        start = batch_index * schedule.batch_size
        rows = torch.arange(start, start + schedule.batch_size) % len(self.samples)  # the last batch wraps around
        batch = self.samples[self.trainer.group.local_rows(rows)]
        cached_as = batch_index if self.cache_teacher else None
        finite = self.trainer.step(batch, schedule.learning_rate(step), step, cached_as)
        self.tokens_trained += schedule.step_tokens
        self.step_seconds += time.monotonic() - began
        return finite

    def _validation_loss(self) -> float | None:
        loss = self.trainer.loss(self.validation)
        return loss if math.isfinite(loss) else None

    def _save_checkpoint(self, steps_done: int, curve: LossCurve) -> float:
        """Save one, and return when the next is due."""
        began = time.monotonic()
        self.job.confirm_inputs()
        self.job.keep(self.checkpoints.save(self.trainer.state(), steps_done, curve))
        seconds = time.monotonic() - began
        self.checkpoint_seconds += seconds
        return time.monotonic() + max(CHECKPOINT_SECONDS, PAUSE * seconds)
