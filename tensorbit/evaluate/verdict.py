"""Judge whether a compressed model still works. docs/verdict.md gives the reasons for the limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tensorbit.evaluate.results import Answers, Quality
from tensorbit.evaluate.tally import AnswerPair, Counts, pair_up
from tensorbit.provenance import Compression

CLOSE = "close"
DEGRADED = "degraded"
DAMAGED = "damaged"
VERDICTS = CLOSE, DEGRADED, DAMAGED  # from best to worst
MEANINGS = {
    CLOSE: "it behaves much as the dense model does",
    DEGRADED: "it still works, but is clearly worse than the dense model",
    DAMAGED: "it is not fit to ship",
}


class Limits(NamedTuple):
    """Past the first of these a model is degraded, and past the second it is damaged."""

    degraded: float
    damaged: float


KL_LIMITS = Limits(0.25, 1.5)
LOST_LIMITS = Limits(0.2, 0.75)  # on the share of the dense model's right answers that are lost
UNENDED_LIMITS = Limits(0.25, 0.65)  # on the share of its ended turns that no longer end
LOOP_LIMITS = Limits(0.15, 0.5)  # on the loops beyond its own, as a share of the instructions
LABEL_LIMITS = Limits(0.04, 0.2)  # on the share of labels that change
ACCURACY_LIMITS = Limits(0.02, 0.15)  # on the fall in accuracy
MIN_COUNT = 10  # a share of fewer answers says little


class Agreement(NamedTuple):
    """A measure of a model that writes no text. It is 1 for the dense model."""

    field: str  # of `Quality`
    title: str
    limits: Limits  # on how far it falls short of 1


AGREEMENTS = (
    Agreement("cosine", "Cosine to the dense embeddings", Limits(0.03, 0.2)),
    Agreement("neighbour_overlap", "Overlap of the 10 nearest neighbours", Limits(0.2, 0.5)),
    Agreement("rank_correlation", "Rank correlation of the scores", Limits(0.03, 0.25)),
    Agreement("marked_agreement", "Agreement on tokens outside the commonest label", Limits(0.1, 0.4)),
)


def measured_agreements(quality: Quality) -> Iterator[tuple[Agreement, float]]:
    for agreement in AGREEMENTS:
        value = getattr(quality, agreement.field)
        if value is not None:
            yield agreement, value


class Sign(NamedTuple):
    """One piece of evidence about the compressed model."""

    loss: float  # 0 for the dense model
    limits: Limits
    text: str  # completes a sentence that opens with "It"

    @property
    def verdict(self) -> str:
        if self.loss <= self.limits.degraded:
            return CLOSE
        if self.loss <= self.limits.damaged:
            return DEGRADED
        return DAMAGED  # also for NaN


@dataclass(frozen=True)
class Assessment:
    """What was measured of a compressed model, and the verdict that follows. The worst sign decides."""

    quality: Quality
    dense_answers: Answers
    compressed_answers: Answers
    recipe: Compression | None  # None for another tool's model
    max_kl: float | None = None
    min_kept: float | None = None

    @cached_property
    def pairs(self) -> list[AnswerPair]:
        return pair_up(self.dense_answers, self.compressed_answers)

    @cached_property
    def counts(self) -> Counts:
        return Counts.of(self.pairs)

    @property
    def skipped(self) -> str:
        """Say why the probes were skipped. It is empty if both models answered."""
        return self.dense_answers.skipped or self.compressed_answers.skipped

    @cached_property
    def signs(self) -> list[Sign]:
        return [*_probe_signs(self.counts, self.dense_answers.chat), *_quality_signs(self.quality)]

    @property
    def verdict(self) -> str:
        return max((sign.verdict for sign in self.signs), key=VERDICTS.index)

    @property
    def reason(self) -> str:
        """Name the signs that decide the verdict. For a model that is close, the first is enough."""
        deciding = [sign.text for sign in self.signs if sign.verdict == self.verdict]
        if self.verdict == CLOSE:
            return f"it {deciding[0]}"
        return f"it {'; '.join(deciding)}"

    @property
    def missed_gates(self) -> list[str]:
        """Describe each gate that the model misses. A gate that could not be measured is missed."""
        missed = []
        kl = self.quality.kl_divergence
        if self.max_kl is not None and not kl <= self.max_kl:  # NaN misses it too
            missed.append(f"max_kl is {self.max_kl:g}, and the KL divergence is {kl:.3g}")
        if self.min_kept:
            kept = self.counts.kept
            if kept is None:
                cause = self.skipped or "the dense model answers no question rightly"
                missed.append(f"min_kept is {self.min_kept:g}, and could not be measured: {cause}")
            elif kept < self.min_kept:
                missed.append(f"min_kept is {self.min_kept:g}, and the share kept is {kept:.3f}")
        return missed

    @property
    def passes(self) -> bool:
        """The user's gates decide this. Without any, a model passes unless it is damaged."""
        if self.max_kl is None and self.min_kept is None:
            return self.verdict != DAMAGED
        return not self.missed_gates


def _probe_signs(counts: Counts, chat: bool) -> Iterator[Sign]:
    dense = counts.dense
    compressed = counts.compressed
    if dense.right >= MIN_COUNT:
        lost = (dense.right - counts.kept_count) / dense.right
        yield Sign(lost, LOST_LIMITS, f"keeps {counts.kept:.0%} of the dense model's right answers")
    if chat and dense.ended >= MIN_COUNT:  # a base model has no turns
        unended = 1 - compressed.ended / dense.ended
        yield Sign(unended, UNENDED_LIMITS, f"ends {compressed.ended} turns where the dense model ends {dense.ended}")
    if counts.instructions >= MIN_COUNT:
        new_loops = (compressed.loops - dense.loops) / counts.instructions
        text = f"loops on {compressed.loops} of {counts.instructions} instructions"
        yield Sign(new_loops, LOOP_LIMITS, f"{text}, and the dense model on {dense.loops}")


def _quality_signs(quality: Quality) -> Iterator[Sign]:
    for agreement, value in measured_agreements(quality):
        yield Sign(1 - value, agreement.limits, f"has {value:.3f} for {agreement.title.lower()}")
    if not quality.is_language_model and not quality.is_embedding_model:
        same_label = quality.top1_agreement
        yield Sign(1 - same_label, LABEL_LIMITS, f"gives the dense model's label {same_label:.1%} of the time")
    if quality.dense_accuracy is not None and quality.pruned_accuracy is not None:
        text = f"has an accuracy of {quality.pruned_accuracy:.1%}, and the dense model {quality.dense_accuracy:.1%}"
        yield Sign(quality.dense_accuracy - quality.pruned_accuracy, ACCURACY_LIMITS, text)
    yield Sign(quality.kl_divergence, KL_LIMITS, f"has a KL divergence of {quality.kl_divergence:.3f}")
