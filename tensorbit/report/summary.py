"""Sum up an assessment, or a whole run, in a few lines for the terminal."""

import re
import textwrap
from collections.abc import Iterator

from tensorbit.evaluate.advice import advice
from tensorbit.evaluate.results import Quality
from tensorbit.evaluate.verdict import Assessment, measured_agreements
from tensorbit.progress import printable, size
from tensorbit.report.findings import Findings

LABEL_WIDTH = 12
LOST_EXAMPLES = 2
EXAMPLE_WIDTH = 100


def summary_line(label: str, text: str) -> str:
    return f"{label:{LABEL_WIDTH}}{text}"


def assessment_lines(assessment: Assessment) -> Iterator[str]:
    yield summary_line("verdict", f"{assessment.verdict}: {assessment.reason}")
    yield summary_line("quality", ", ".join(_quality_phrases(assessment.quality)))
    yield from _probe_lines(assessment)
    if settings := advice(assessment):
        yield summary_line("try", ", or ".join(settings))
    for gate in assessment.missed_gates:
        yield summary_line("gate", gate)


def run_summary(findings: Findings) -> str:
    """The user's text and the model's may hold line breaks and control characters, which are made harmless."""
    lines = [re.sub(r"\s*\n\s*", " ", line).rstrip() for line in _run_lines(findings)]
    return "\n".join(map(printable, lines))


def _quality_phrases(quality: Quality) -> Iterator[str]:
    if quality.is_language_model:
        yield f"perplexity {quality.pruned_perplexity:.2f} (dense {quality.dense_perplexity:.2f})"
    yield f"KL {quality.kl_divergence:.3f}"
    yield f"top-1 agreement {quality.top1_agreement:.1%}"
    for agreement, value in measured_agreements(quality):
        yield f"{agreement.field.replace('_', ' ')} {value:.3f}"
    if quality.dense_accuracy is not None:
        yield f"pruned accuracy {quality.pruned_accuracy:.3f}"
        yield f"dense accuracy {quality.dense_accuracy:.3f}"


def _probe_lines(assessment: Assessment) -> Iterator[str]:
    counts = assessment.counts
    if assessment.skipped and assessment.quality.is_language_model:
        yield summary_line("probes", f"skipped: {assessment.skipped}")
    if counts.questions:
        right = f"{counts.compressed.right} (dense {counts.dense.right})"
        yield summary_line("answers", f"right {right} of {counts.questions}, kept {counts.kept_count}")
    if counts.instructions:
        ended = f"{counts.compressed.ended} (dense {counts.dense.ended})"
        loops = f"{counts.compressed.loops} (dense {counts.dense.loops})"
        yield summary_line("turns", f"ended {ended} and loops {loops} of {counts.instructions}")
    lost = [pair for pair in assessment.pairs if pair.change == "lost"]
    for pair in lost[:LOST_EXAMPLES]:
        yield summary_line("lost", _shorten(pair.prompt))
        yield summary_line("  dense", _shorten(pair.dense.text))
        yield summary_line("  pruned", _shorten(pair.compressed.text))


def _shorten(text: str) -> str:
    return textwrap.shorten(text, EXAMPLE_WIDTH, placeholder="...")


def _run_lines(findings: Findings) -> Iterator[str]:
    yield from assessment_lines(findings.assessment)
    distillation = findings.provenance.distillation
    if distillation and distillation.applied:
        _, before = distillation.curve[0]
        tokens, after = distillation.curve[-1]
        loss = "KL" if findings.assessment.quality.is_language_model else "loss"
        yield summary_line("distilled", f"on {tokens:,} tokens: held-out {loss} from {before:.3f} to {after:.3f}")
    for tower in findings.towers():
        yield summary_line("left dense", tower)
    yield summary_line("size", f"{size(findings.file_bytes)}, {findings.size_ratio:.3f} of the source")
    for warning in findings.warnings():
        yield summary_line("warning", warning)
    smoke = findings.smoke
    if smoke.chat:
        yield summary_line("prompt", smoke.prompt)
        yield summary_line("text", smoke.text)
    else:
        yield summary_line("text", smoke.prompt + smoke.text)
