"""A run's steps and its memory. The Snakefile reads this, so it imports no torch."""

from dataclasses import dataclass

from tensorbit.models import tasks
from tensorbit.pattern import ceil_div

MIN_STEP_TOKENS = 1024
MAX_STEPS = 4096  # a longer run takes larger steps, which suit a GPU
WARM_UP_STEPS = 10
VALIDATION_WINDOWS = 8  # held out of training
VALIDATION_DOCUMENTS = 64  # likewise, for an encoder
VALIDATIONS = 8  # in a run, after the one at its start
MAX_DOCUMENTS = 1 << 18
MIN_IMAGE_TOKENS = 128
MIN_SENTENCE_TOKENS = 16
PASSES = 7  # a token's cost, in the products of a forward pass: four such, and the rest of a step


@dataclass(frozen=True)
class Schedule:
    """The batch size, the number of steps and each step's learning rate, for a number of tokens to train on."""

    tokens: int
    length: int  # tokens in a sample, on average
    devices: int
    peak_rate: float
    validation_samples: int

    @property
    def batch_size(self) -> int:
        """The samples in a step, on all devices together."""
        tokens = min(self.tokens, max(MIN_STEP_TOKENS, self.tokens // MAX_STEPS))
        return ceil_div(tokens, self.length * self.devices) * self.devices

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.length

    @property
    def steps(self) -> int:
        return ceil_div(self.tokens, self.step_tokens)

    def steps_per_epoch(self, samples: int) -> int:
        """Return the steps in one reading of the text. Every epoch has the same batches."""
        return ceil_div(samples, self.batch_size)

    def learning_rate(self, step: int) -> float:
        """Warm up, and decay linearly to 0."""
        return self.peak_rate * min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / self.steps)

    def validates_after(self, steps_done: int) -> bool:
        """Return whether the held-out loss is due. It is spaced to take at most a tenth of the time."""
        interval = max(self.steps // VALIDATIONS, ceil_div(5 * self.validation_samples, self.batch_size))
        return steps_done == self.steps or steps_done % interval == 0


def validation_size(task: str) -> int:
    """Return how many samples are held out of training."""
    return VALIDATION_DOCUMENTS if task in tasks.ENCODERS else VALIDATION_WINDOWS


def samples_needed(tokens: int, length: int, task: str) -> int:
    """Return enough samples for a run, even if they are short sentences or small images."""
    if task == tasks.LANGUAGE:
        return ceil_div(tokens, length) + VALIDATION_WINDOWS
    shortest = MIN_IMAGE_TOKENS if task == tasks.IMAGES else min(MIN_SENTENCE_TOKENS, length)
    return min(MAX_DOCUMENTS, ceil_div(tokens, shortest)) + validation_size(task)


def memory(block_weights: float, other_weights: float, itemsize: int, devices: int) -> float:
    """Return the bytes on each device, without activations, where products have `itemsize` bytes a number."""
    master_and_moments = 3 * 4
    mask = 2
    student_gradient_and_teacher = 3 * itemsize
    per_block_weight = master_and_moments + mask + student_gradient_and_teacher
    return block_weights * per_block_weight / devices + 2 * itemsize * other_weights
