"""The evidence for a verdict as rows, which the report, the model card and `tensorbit eval` share."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from tensorbit.evaluate.advice import advice
from tensorbit.evaluate.verdict import Assessment, measured_agreements

RIGHT_ANSWERS = "Right answers"


class Measure(NamedTuple):
    name: str
    dense: float
    pruned: float


class AnswerRow(NamedTuple):
    prompt: str
    expected: str
    change: str
    dense: str
    compressed: str


def quality_measures(assessment: Assessment) -> Iterator[Measure]:
    counts = assessment.counts
    if counts.questions:
        yield Measure(f"{RIGHT_ANSWERS}, of {counts.questions}", counts.dense.right, counts.compressed.right)
    if counts.schemas:
        yield Measure(f"Valid JSON, of {counts.schemas}", counts.dense.valid_json, counts.compressed.valid_json)
    if counts.instructions:
        yield Measure(f"Turns ended, of {counts.instructions}", counts.dense.ended, counts.compressed.ended)
        yield Measure(f"Loops, of {counts.instructions}", counts.dense.loops, counts.compressed.loops)
    if counts.kept is not None:
        yield Measure(f"{RIGHT_ANSWERS} kept (%)", 100.0, 100 * counts.kept)

    quality = assessment.quality
    if quality.dense_perplexity is not None and quality.pruned_perplexity is not None:
        yield Measure("Perplexity", quality.dense_perplexity, quality.pruned_perplexity)
    if quality.retrieval:
        for name, measure in quality.retrieval.measures().items():
            yield Measure(name[0].upper() + name[1:], measure.dense, measure.compressed)
    for agreement, value in measured_agreements(quality):
        yield Measure(agreement.title, 1.0, value)
    if quality.dense_accuracy is not None and quality.pruned_accuracy is not None:
        yield Measure("Accuracy", quality.dense_accuracy, quality.pruned_accuracy)
    yield Measure("KL divergence (nats)", 0.0, quality.kl_divergence)
    for kind, kl in quality.kl_by_kind.items():
        yield Measure(f"KL divergence on {kind}", 0.0, kl)
    yield Measure("Top-1 agreement (%)", 100.0, 100 * quality.top1_agreement)


def answer_rows(assessment: Assessment) -> list[AnswerRow]:
    return [
        AnswerRow(pair.prompt, " | ".join(pair.expected), pair.change, pair.dense.text, pair.compressed.text)
        for pair in assessment.pairs
    ]


def assessment_json(assessment: Assessment) -> dict[str, object]:
    """Lay an assessment out as `tensorbit eval --json` prints it."""
    return {
        "verdict": assessment.verdict,
        "border": assessment.border,
        "evidence": [{"verdict": sign.verdict, "text": sign.text} for sign in assessment.signs],
        "caveats": assessment.caveats,
        **{key: value for key, value in assessment.quality.as_json().items() if key != "stretches"},
        "probes": {"skipped": assessment.skipped} if assessment.skipped else asdict(assessment.counts),
        "measures": list(quality_measures(assessment)),
        "advice": advice(assessment),
        "missed_gates": assessment.missed_gates,
        "answers": [row._asdict() for row in answer_rows(assessment)],
    }
