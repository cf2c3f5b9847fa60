"""Judge whether a compressed model still works. docs/verdict.md gives the reasons for the limits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tensorbit.evaluate.results import Answers, Gate, Quality, Retrieval
from tensorbit.evaluate.tally import AnswerPair, Counts, pair_up
from tensorbit.provenance import Compression

CLOSE = "close"
DEGRADED = "degraded"
DAMAGED = "damaged"
VERDICTS = CLOSE, DEGRADED, DAMAGED  # from best to worst
MEANINGS = {
    CLOSE: "it behaves much as the original does",
    DEGRADED: "it still works, but is clearly worse than the original",
    DAMAGED: "it is not fit to ship",
}


class Limits(NamedTuple):
    """Past the first of these a model is degraded, and past the second it is damaged."""

    degraded: float
    damaged: float

    def grade(self, loss: float) -> str:
        if loss <= self.degraded:
            return CLOSE
        if loss <= self.damaged:
            return DEGRADED
        return DAMAGED  # also for NaN


KL_LIMITS = Limits(0.25, 1.5)
LOST_LIMITS = Limits(0.2, 0.75)  # on the share of the dense model's right answers that are lost
UNENDED_LIMITS = Limits(0.25, 0.65)  # on the share of its ended turns that no longer end
LOOP_LIMITS = Limits(0.15, 0.5)  # on the loops beyond its own, as a share of the instructions
LABEL_LIMITS = Limits(0.04, 0.2)  # on the share of labels that change
ACCURACY_LIMITS = Limits(0.02, 0.15)  # on the fall in accuracy, in recall, or in MRR
MIN_COUNT = 10  # a share of fewer answers says little
DRAW_NOISE = 0.07  # another draw of the calibration text moves a loss by about this share of it
BORDER = 2  # standard errors by which another seed could plausibly move a sign


class Agreement(NamedTuple):
    """A measure of a model that writes no text. It is 1 for the dense model."""

    field: str  # of `Quality`
    title: str
    limits: Limits  # on how far it falls short of 1


AGREEMENTS = (
    Agreement("cosine", "Cosine to the original's embeddings", Limits(0.03, 0.2)),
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
    """One piece of evidence about the compressed model. Only the loss beyond one standard error counts against it."""

    loss: float  # 0 for the dense model
    error: float  # the standard error of the loss
    limits: Limits
    text: str  # completes a sentence that opens with "It"
    brief: str  # the measure and its value, for a table

    @property
    def counted_loss(self) -> float:
        return self.loss - self.error

    @property
    def verdict(self) -> str:
        return self.limits.grade(self.counted_loss)

    @property
    def lucky_verdict(self) -> str:
        return self.limits.grade(self.counted_loss - BORDER * self.error)

    @property
    def unlucky_verdict(self) -> str:
        return self.limits.grade(self.counted_loss + BORDER * self.error)


def _worst(verdicts: Iterator[str]) -> str:
    return max(verdicts, key=VERDICTS.index)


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
        return [*_probe_signs(self.pairs, self.counts, self.dense_answers.chat), *_quality_signs(self.quality)]

    @property
    def verdict(self) -> str:
        return _worst(sign.verdict for sign in self.signs)

    @property
    def border(self) -> str | None:
        """The verdict that another seed could plausibly give in place of this one."""
        place = VERDICTS.index(self.verdict)
        if _worst(sign.unlucky_verdict for sign in self.signs) != self.verdict:
            return VERDICTS[place + 1]
        if _worst(sign.lucky_verdict for sign in self.signs) != self.verdict:
            return VERDICTS[place - 1]
        return None

    @property
    def deciding_sign(self) -> Sign:
        """Of the signs that have the verdict, the one that lies furthest out, as a multiple of its first limit."""
        deciding = [sign for sign in self.signs if sign.verdict == self.verdict]
        return max(deciding, key=lambda sign: sign.counted_loss / sign.limits.degraded)

    @property
    def reason(self) -> str:
        """Name the signs that decide the verdict. For a model that is close, the first is enough."""
        deciding = [sign.text for sign in self.signs if sign.verdict == self.verdict]
        if self.verdict == CLOSE:
            return f"it {deciding[0]}"
        return f"it {'; '.join(deciding)}"

    @property
    def border_note(self) -> str:
        """It is empty if the verdict lies on no border."""
        if self.border is None:
            return ""
        note = f"on the border of {self.border}, which another seed could give"
        nearly_worse = [
            sign.text for sign in self.signs if VERDICTS.index(sign.unlucky_verdict) > VERDICTS.index(self.verdict)
        ]
        if nearly_worse:
            note += f": it {'; '.join(nearly_worse)}"
        return note

    @property
    def caveats(self) -> list[str]:
        """Say what the verdict could not take into account."""
        caveats = list(_too_few(self.counts, self.dense_answers.chat))
        retrieval = self.quality.retrieval
        if retrieval and retrieval.queries < MIN_COUNT:
            caveats.append(f"There are {retrieval.queries} queries: too few to count in the verdict.")
        if self.quality.judged_by == "streamed":
            caveats.append(
                "It was judged streamed, one block at a time, and not by the runtime that serves it, "
                "for which it is too large or too slow on this machine."
            )
        return caveats

    @property
    def misses_max_kl(self) -> bool:
        return self.max_kl is not None and not self.quality.kl_divergence <= self.max_kl  # NaN misses it too

    @property
    def misses_min_kept(self) -> bool:
        kept = self.counts.kept
        return kept is not None and kept < (self.min_kept or 0)

    @property
    def gates(self) -> list[Gate]:
        """A gate that could not be measured is missed."""
        gates = []
        if self.max_kl is not None:
            gates.append(Gate("max_kl", self.max_kl, self.quality.kl_divergence, passed=not self.misses_max_kl))
        if self.min_kept:
            kept = self.counts.kept
            gates.append(Gate("min_kept", self.min_kept, kept, passed=kept is not None and not self.misses_min_kept))
        return gates

    @property
    def missed_gates(self) -> list[str]:
        return [f"{gate.name} is {gate.limit:g}, and {self._miss(gate)}" for gate in self.gates if not gate.passed]

    def _miss(self, gate: Gate) -> str:
        if gate.measured is None:
            return f"could not be measured: {self.skipped or 'the original answers no question rightly'}"
        if gate.name == "max_kl":
            return f"the KL divergence is {gate.measured:.3g}"
        return f"the share kept is {gate.measured:.3f}"

    @property
    def gated(self) -> bool:
        return self.max_kl is not None or self.min_kept is not None

    @property
    def passes(self) -> bool:
        """The user's gates decide this. Without any, a model passes unless it is damaged."""
        if not self.gated:
            return self.verdict != DAMAGED
        return not self.missed_gates


def _too_few(counts: Counts, chat: bool) -> Iterator[str]:
    too_few = f"too few to count in the verdict, which needs {MIN_COUNT}"
    if counts.questions and counts.dense.right < MIN_COUNT:
        caveat = f"The original gets {counts.dense.right} of {counts.questions} questions right: {too_few}."
        if lost := counts.dense.right - counts.kept_count:
            caveat += f" This model loses {lost} of them."
        yield caveat
    if 0 < counts.instructions < MIN_COUNT:
        yield f"Instructions are only {counts.instructions} of the probes: {too_few}."
    elif chat and counts.instructions and counts.dense.ended < MIN_COUNT:
        yield f"The original ends {counts.dense.ended} of {counts.instructions} turns: {too_few}."


def _paired_error(changes: list[int]) -> float:
    """The standard error of a sum of changes, each -1, 0 or 1. One more is assumed, since seeing none proves little."""
    changed = sum(map(abs, changes)) + 1
    return math.sqrt(changed - sum(changes) ** 2 / len(changes))


def _probe_signs(pairs: list[AnswerPair], counts: Counts, chat: bool) -> Iterator[Sign]:
    dense = counts.dense
    compressed = counts.compressed
    instructions = [pair for pair in pairs if not pair.expected]
    if dense.right >= MIN_COUNT:
        losses = [int(pair.change == "lost") for pair in pairs if pair.dense.right]
        error = _paired_error(losses) / dense.right
        text = f"keeps {counts.kept:.0%} (±{100 * error:.0f}) of the original's right answers"
        yield Sign(sum(losses) / dense.right, error, LOST_LIMITS, text, f"keeps {counts.kept:.0%} of answers")
    if dense.valid_json >= MIN_COUNT:
        losses = [int(not pair.compressed.valid_json) for pair in pairs if pair.dense.valid_json]
        error = _paired_error(losses)
        brief = f"keeps {dense.valid_json - sum(losses)} of {dense.valid_json} schemas"
        text = f"{brief} (±{error:.0f}) that the original keeps unaided"
        yield Sign(sum(losses) / dense.valid_json, error / dense.valid_json, LOST_LIMITS, text, brief)
    if chat and dense.ended >= MIN_COUNT:  # a base model has no turns
        error = _paired_error([pair.dense.ended - pair.compressed.ended for pair in instructions])
        text = f"ends {compressed.ended} turns (±{error:.0f}) where the original ends {dense.ended}"
        brief = f"ends {compressed.ended} turns for {dense.ended}"
        yield Sign(1 - compressed.ended / dense.ended, error / dense.ended, UNENDED_LIMITS, text, brief)
    if counts.instructions >= MIN_COUNT:
        error = _paired_error([pair.compressed.loops - pair.dense.loops for pair in instructions])
        new_loops = (compressed.loops - dense.loops) / counts.instructions
        brief = f"loops on {compressed.loops} of {counts.instructions}"
        text = f"{brief} instructions (±{error:.0f}), and the original on {dense.loops}"
        yield Sign(new_loops, error / counts.instructions, LOOP_LIMITS, text, brief)


def _noise(loss: float, sampling_error: float | None) -> float:
    """Join the noise of the held-out samples with that of the calibration text."""
    noise = math.hypot(sampling_error or 0.0, DRAW_NOISE * loss)
    return noise if math.isfinite(noise) else 0.0


def kl_noise(quality: Quality) -> float:
    return _noise(quality.kl_divergence, quality.kl_error)


def _retrieval_signs(retrieval: Retrieval) -> Iterator[Sign]:
    if retrieval.queries < MIN_COUNT:
        return
    for name, measure in retrieval.measures().items():
        fall = measure.dense - measure.compressed
        error = _noise(fall, measure.error)
        text = f"has {measure.compressed:.3f} (±{error:.3f}) for {name}, and the original {measure.dense:.3f}"
        yield Sign(fall, error, ACCURACY_LIMITS, text, f"{name} {measure.compressed:.3f}")


def _quality_signs(quality: Quality) -> Iterator[Sign]:
    errors = quality.standard_errors
    if quality.retrieval:
        yield from _retrieval_signs(quality.retrieval)
    for agreement, value in measured_agreements(quality):
        error = _noise(1 - value, errors.get(agreement.field))
        text = f"has {value:.3f} (±{error:.3f}) for {agreement.title.lower()}"
        yield Sign(1 - value, error, agreement.limits, text, f"{agreement.field.replace('_', ' ')} {value:.3f}")
    if not quality.is_language_model and not quality.is_embedding_model:
        same = quality.top1_agreement
        error = _noise(1 - same, errors.get("top1_agreement"))
        text = f"gives the original's label {same:.1%} (±{100 * error:.1f}) of the time"
        yield Sign(1 - same, error, LABEL_LIMITS, text, f"same label {same:.1%}")
    if quality.dense_accuracy is not None and quality.pruned_accuracy is not None:
        fall = quality.dense_accuracy - quality.pruned_accuracy
        error = _noise(fall, errors.get("pruned_accuracy"))
        accuracy = f"{quality.pruned_accuracy:.1%}"
        text = f"has an accuracy of {accuracy} (±{100 * error:.1f}), and the original {quality.dense_accuracy:.1%}"
        yield Sign(fall, error, ACCURACY_LIMITS, text, f"accuracy {accuracy}")
    kl = quality.kl_divergence
    error = kl_noise(quality)
    yield Sign(kl, error, KL_LIMITS, f"has a KL divergence of {kl:.3f} (±{error:.3f})", f"KL {kl:.3f}")
