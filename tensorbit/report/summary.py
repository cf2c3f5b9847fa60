"""Sum up an assessment, or a whole run, in a few lines for the terminal."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from tensorbit.evaluate.results import Contender, Paired, Quality
from tensorbit.evaluate.standing import kinds_of
from tensorbit.evaluate.verdict import Assessment, kl_noise, measured_agreements
from tensorbit.progress import printable, size
from tensorbit.report.comparison import comparison_view
from tensorbit.report.findings import Findings
from tensorbit.targets import TARGETS

LABEL_WIDTH = 12
LOST_EXAMPLES = 2
EXAMPLE_WIDTH = 100
# The lines from either of these on come last, so that a sweep can leave them out.
COMPARED_LABEL = "compared"
ADVICE_LABEL = "try"


def summary_line(label: str, text: str) -> str:
    return f"{label:{LABEL_WIDTH}}{text}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table, in which the user's text stays on its line."""
    cells = [[printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def comparison_lines(contenders: Sequence[Contender]) -> Iterator[str]:
    """The table without its columns for the kinds of text, and then how our files stand."""
    view = comparison_view(contenders)
    shown = [index for index, title in enumerate(view.header) if title and title not in kinds_of(contenders[0])]
    for index, line in enumerate(aligned([[row[column] for column in shown] for row in (view.header, *view.rows)])):
        yield summary_line("" if index else COMPARED_LABEL, line)
    for statement in view.statements:
        names = printable(f"{statement.ours} against {statement.peer}").replace("\n", " ")
        yield summary_line("", f"{names}: {statement.text}")


def assessment_lines(assessment: Assessment) -> Iterator[str]:
    yield summary_line("verdict", f"{assessment.verdict}: {assessment.reason}")
    if assessment.border:
        yield summary_line("", assessment.border_note)
    for caveat in assessment.caveats:
        yield summary_line("note", caveat)
    for gate in assessment.missed_gates:
        yield summary_line("gate", gate)
    quality = assessment.quality
    divergence = f"KL divergence {quality.kl_divergence:.3f} (±{kl_noise(quality):.3f})"
    yield summary_line("quality", f"{divergence}, where 0 would be the same as the original")
    if quality.kl_by_kind:
        yield summary_line("", ", ".join(f"{kind} {kl:.3f}" for kind, kl in quality.kl_by_kind.items()))
    yield summary_line("", ", ".join(_quality_phrases(quality)))
    if retrieval := quality.retrieval:
        found = [f"{name} {x.compressed:.3f} (original {x.dense:.3f})" for name, x in retrieval.measures().items()]
        yield summary_line("search", ", ".join(found))
        yield summary_line("", f"for {retrieval.queries} queries, each among {retrieval.candidates} passages")
    yield from _probe_lines(assessment)


def advice_lines(suggestions: Iterable[str]) -> list[str]:
    return [summary_line(ADVICE_LABEL, suggestion) for suggestion in suggestions]


def run_summary(findings: Findings) -> str:
    """The user's text and the model's may hold line breaks and control characters, which are made harmless."""
    lines = [re.sub(r"\s*\n\s*", " ", line).rstrip() for line in _run_lines(findings)]
    return "\n".join(map(printable, lines))


def _quality_phrases(quality: Quality) -> Iterator[str]:
    if quality.is_language_model:
        yield f"same next token {quality.top1_agreement:.1%} of the time"
        yield f"perplexity {quality.pruned_perplexity:.2f} (original {quality.dense_perplexity:.2f})"
    elif quality.is_embedding_model:
        yield f"same nearest neighbour {quality.top1_agreement:.1%} of the time"
    else:
        yield f"same label {quality.top1_agreement:.1%} of the time"
    for agreement, value in measured_agreements(quality):
        yield f"{agreement.field.replace('_', ' ')} {value:.3f}"
    if quality.dense_accuracy is not None:
        yield f"accuracy {quality.pruned_accuracy:.3f} (original {quality.dense_accuracy:.3f})"


def _probe_lines(assessment: Assessment) -> Iterator[str]:
    counts = assessment.counts
    if assessment.skipped and assessment.quality.is_language_model:
        yield summary_line("probes", f"skipped: {assessment.skipped}")
    if counts.questions:
        right = f"{counts.compressed.right} of {counts.questions} right (original {counts.dense.right})"
        yield summary_line("answers", f"{right}; {counts.kept_count} of the original's are still right")
    if counts.instructions:
        ended = f"{counts.compressed.ended} come to an end (original {counts.dense.ended})"
        loops = f"{counts.compressed.loops} loop (original {counts.dense.loops})"
        yield summary_line("turns", f"of {counts.instructions} longer answers, {ended} and {loops}")
    lost = [pair for pair in assessment.pairs if pair.change == "lost"]
    for pair in lost[:LOST_EXAMPLES]:
        yield summary_line("lost", _shorten(pair.prompt))
        yield summary_line("  original", _shorten(pair.dense.text))
        yield summary_line("  now", _shorten(pair.compressed.text))


def _shorten(text: str) -> str:
    return textwrap.shorten(text, EXAMPLE_WIDTH, placeholder="...")


def _time_phrase(milliseconds: Paired) -> str:
    gain = milliseconds.dense / milliseconds.compressed
    return f"{milliseconds.compressed:.1f} ms (original {milliseconds.dense:.1f}, so {gain:.1f} times the speed)"


def _run_lines(findings: Findings) -> Iterator[str]:
    yield from assessment_lines(findings.assessment)
    distillation = findings.provenance.distillation
    if distillation and distillation.applied:
        _, before = distillation.curve[0]
        tokens, after = distillation.curve[-1]
        loss = "KL" if findings.assessment.quality.is_language_model else "loss"
        yield summary_line("distilled", f"on {tokens:,} tokens: held-out {loss} from {before:.3f} to {after:.3f}")
    for tower in findings.towers():
        yield summary_line("unchanged", f"{tower}, since text does not pass through it")
    yield summary_line("weights", str(findings.weights))
    source_size = size(findings.provenance.source.weight_bytes)
    target = TARGETS[findings.provenance.recipe.target]
    file_size = size(findings.file_bytes) + (f" as {target.name}" if target.is_export else "")
    yield summary_line("size", f"{file_size}, {findings.size_ratio:.3f} of the source's {source_size}")
    quality = findings.assessment.quality
    if quality.tokens_per_second and quality.dense_tokens_per_second:
        speed = f"{quality.tokens_per_second:.0f} tokens a second on this CPU"
        yield summary_line("speed", f"{speed} (original {quality.dense_tokens_per_second:.0f})")
    if latency := quality.latency:
        yield summary_line("speed", f"{_time_phrase(latency.alone)} for one sample on this CPU")
        yield summary_line("", f"{_time_phrase(latency.in_batch)} for each in a batch of {latency.batch}")
    for warning in findings.warnings():
        yield summary_line("warning", warning)
    smoke = findings.smoke
    if smoke.chat:
        yield summary_line("prompt", smoke.prompt)
        yield summary_line("text", smoke.text)
    else:
        yield summary_line("text", smoke.prompt + smoke.text)
    if findings.peers:
        yield from comparison_lines(findings.contenders())
    yield from advice_lines(findings.advice())
