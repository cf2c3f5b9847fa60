"""What a model takes, what it gives, and how two models' outputs differ.

Samples are windows of tokens [count, tokens], images, or documents [count, tokens, 2]. A document's token is its id
and its type, and both are PADDING after its end.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.pooling import Pooling


def kl_divergence(logits: Tensor, target: Tensor) -> Tensor:
    """Return KL(target || logits), summed over the rows. Both are given as logits."""
    target = target.log_softmax(-1, torch.float32)
    return (target.exp() * (target - logits.log_softmax(-1, torch.float32))).sum()


def yes_or_no(logits: Tensor) -> Tensor:
    """Give each logit a row of its own, [no, yes], whose softmax is its sigmoid."""
    return functional.pad(logits.reshape(-1, 1), (1, 0))


@dataclass(frozen=True)
class Modality:
    """An image classifier, and what the others have in common with one."""

    task: ClassVar[str] = tasks.IMAGES
    purpose: ClassVar[str] = "classifies images"
    causal: ClassVar[bool] = False
    multi_label: bool = field(default=False, kw_only=True)  # whether each label holds or not, apart from the others

    def _choices(self, rows: Tensor) -> Tensor:
        return yes_or_no(rows) if self.multi_label else rows

    def arguments(self, samples: Tensor) -> dict[str, Any]:
        """Return the keyword arguments of the model's forward pass."""
        return {"pixel_values": samples}

    def token_mask(self, samples: Tensor) -> Tensor | None:
        """Return a mask [count, tokens] of the tokens that are no padding, or None if samples are never padded."""
        return None

    def trimmed(self, samples: Tensor) -> Tensor:
        """Cut off the padding that all the samples have."""
        return samples

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        """Return a row of the model's output for each prediction."""
        return output.logits

    def distance(self, rows: Tensor, target: Tensor) -> Tensor:
        """Return how far one model's rows are from another's, summed."""
        return kl_divergence(self._choices(rows), self._choices(target))

    def sampled_loss(self, rows: Tensor, random: torch.Generator) -> Tensor:
        """Return a loss whose squared gradient stands for the curvature of `distance`. The model gives the labels."""
        rows = self._choices(rows)
        labels = torch.multinomial(rows.detach().softmax(-1).cpu(), 1, generator=random)[:, 0]
        return functional.cross_entropy(rows, labels.to(rows.device), reduction="sum")


class Language(Modality):
    task = tasks.LANGUAGE
    purpose = "is a language model"
    causal = True

    def arguments(self, samples: Tensor) -> dict[str, Any]:
        return {"input_ids": samples, "use_cache": False}

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        return output.logits.flatten(0, 1)


@dataclass(frozen=True)
class Sequences(Modality):
    task = tasks.SEQUENCES
    purpose = "classifies texts"
    pad_token_id: int = 0  # the model's own, from which RoBERTa counts positions
    has_token_types: bool = False

    def arguments(self, samples: Tensor) -> dict[str, Any]:
        real = self.token_mask(samples)
        ids, types = samples.long().unbind(-1)
        arguments = {"input_ids": ids.masked_fill(~real, self.pad_token_id), "attention_mask": real.long()}
        if self.has_token_types:
            arguments["token_type_ids"] = types.clamp(min=0)
        return arguments

    def token_mask(self, samples: Tensor) -> Tensor:
        return samples[..., 0] != tasks.PADDING

    def trimmed(self, samples: Tensor) -> Tensor:
        longest = int(self.token_mask(samples).sum(1).max())
        return samples[:, :longest]


class Tokens(Sequences):
    task = tasks.TOKENS
    purpose = "classifies the words of texts"

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        return output.logits[self.token_mask(samples)]


class Scores(Sequences):
    task = tasks.SCORES
    purpose = "scores pairs of texts"

    def distance(self, rows: Tensor, target: Tensor) -> Tensor:
        return functional.smooth_l1_loss(rows.float(), target.float(), reduction="sum") / 10  # scores span about 10

    def sampled_loss(self, rows: Tensor, random: torch.Generator) -> Tensor:
        signs = torch.randn(rows.shape, generator=random).sign()
        return (rows * signs.to(rows.device)).sum()


@dataclass(frozen=True)
class Embeddings(Scores):
    task = tasks.EMBEDDINGS
    purpose = "embeds texts"
    pooling: Pooling = Pooling()  # noqa: RUF009 (it is frozen)

    def rows(self, output: Any, samples: Tensor) -> Tensor:
        return self.pooling(output.last_hidden_state, self.token_mask(samples))

    def distance(self, rows: Tensor, target: Tensor) -> Tensor:
        return (1 - functional.cosine_similarity(rows.float(), target.float())).sum()

    def sampled_loss(self, rows: Tensor, random: torch.Generator) -> Tensor:
        return super().sampled_loss(functional.normalize(rows), random)


def modality_of(store: Store, model: Any) -> Modality:
    task = tasks.task_of(store.json("config.json"), store.files)
    multi_label = getattr(model.config, "problem_type", None) == "multi_label_classification"
    if model.main_input_name == "pixel_values":
        return Modality(multi_label=multi_label)
    if task not in tasks.ENCODERS:
        return Language()
    pad_token_id = getattr(model.config, "pad_token_id", None) or 0
    has_token_types = (getattr(model.config, "type_vocab_size", None) or 0) > 1
    if task == tasks.EMBEDDINGS:
        return Embeddings(pad_token_id, has_token_types, Pooling.of(store))
    if task == tasks.SEQUENCES:
        return Sequences(pad_token_id, has_token_types, multi_label=multi_label)
    kinds = {tasks.TOKENS: Tokens, tasks.SCORES: Scores}
    return kinds[task](pad_token_id, has_token_types)
