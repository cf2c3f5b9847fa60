"""What a model takes, what it gives, and how two models' outputs differ.

Samples are windows of tokens [count, tokens], images, or documents [count, tokens, 2]. A document's token is its id
and its type, and both are PADDING after its end.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.pooling import Pooling


def kl_divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """From their logits, summed over the rows."""
    theirs = theirs.log_softmax(-1, torch.float32)
    return (theirs.exp() * (theirs - ours.log_softmax(-1, torch.float32))).sum()


@dataclass(frozen=True)
class Modality:
    """An image classifier, and what the others have in common with one."""

    task: ClassVar[str] = tasks.IMAGES
    purpose: ClassVar[str] = "classifies images"
    causal: ClassVar[bool] = False

    def arguments(self, samples: Tensor) -> dict[str, Any]:
        return {"pixel_values": samples}

    def real(self, samples: Tensor) -> Tensor | None:
        """[count, tokens]: which are no padding. None if all are."""
        return None

    def trimmed(self, samples: Tensor) -> Tensor:
        """Without the padding that all of them have."""
        return samples

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        """A row for each prediction."""
        return output.logits

    def distance(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return kl_divergence(ours, theirs)

    def sampled_loss(self, rows: Tensor, sample: Tensor, random: torch.Generator) -> Tensor:
        """The square of its gradient stands for the curvature of `distance`. Labels come from the model itself."""
        labels = torch.multinomial(rows.detach().softmax(-1).cpu(), 1, generator=random)[:, 0]
        return functional.cross_entropy(rows, labels.to(rows.device), reduction="sum")


class Language(Modality):
    task, purpose, causal = tasks.LANGUAGE, "is a language model", True

    def arguments(self, samples: Tensor) -> dict[str, Any]:
        return {"input_ids": samples, "use_cache": False}

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        return output.logits.flatten(0, 1)

    def sampled_loss(self, rows: Tensor, sample: Tensor, random: torch.Generator) -> Tensor:
        return functional.cross_entropy(rows[:-1], sample[1:].to(rows.device), reduction="sum")


@dataclass(frozen=True)
class Sequences(Modality):
    task, purpose = tasks.SEQUENCES, "classifies texts"
    filler: int = 0  # the model's own padding token, from which RoBERTa counts positions
    typed: bool = False

    def arguments(self, samples: Tensor) -> dict[str, Any]:
        real, (ids, types) = self.real(samples), samples.long().unbind(-1)
        given = {"input_ids": ids.masked_fill(~real, self.filler), "attention_mask": real.long()}
        return given | ({"token_type_ids": types.clamp(min=0)} if self.typed else {})

    def real(self, samples: Tensor) -> Tensor:
        return samples[..., 0] != tasks.PADDING

    def trimmed(self, samples: Tensor) -> Tensor:
        return samples[:, : int(self.real(samples).sum(1).max())]


class Tokens(Sequences):
    task, purpose = tasks.TOKENS, "classifies the words of texts"

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        return output.logits[self.real(samples)]


class Scores(Sequences):
    task, purpose = tasks.SCORES, "scores pairs of texts"

    def distance(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return functional.smooth_l1_loss(ours.float(), theirs.float(), reduction="sum") / 10  # scores span about 10

    def sampled_loss(self, rows: Tensor, sample: Tensor, random: torch.Generator) -> Tensor:
        return (rows * torch.randn(rows.shape, generator=random).sign().to(rows.device)).sum()


@dataclass(frozen=True)
class Embeddings(Scores):
    task, purpose = tasks.EMBEDDINGS, "embeds texts"
    pooling: Pooling = Pooling()  # noqa: RUF009 (it is frozen)

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        return self.pooling(output.last_hidden_state, self.real(samples))

    def distance(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return (1 - functional.cosine_similarity(ours.float(), theirs.float())).sum()

    def sampled_loss(self, rows: Tensor, sample: Tensor, random: torch.Generator) -> Tensor:
        return super().sampled_loss(functional.normalize(rows), sample, random)


def modality_of(store: Store, model: Any) -> Modality:
    task, config = tasks.task_of(store.json("config.json"), store.files), model.config
    if model.main_input_name == "pixel_values":
        return Modality()
    if task not in tasks.ENCODERS:
        return Language()
    common = getattr(config, "pad_token_id", None) or 0, (getattr(config, "type_vocab_size", None) or 0) > 1
    if task == tasks.EMBEDDINGS:
        return Embeddings(*common, Pooling.of(store))
    return {kind.task: kind for kind in (Sequences, Tokens, Scores)}[task](*common)
