"""Gather a recipe's results into one page, its tables and a summary for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from tensorbit.artifacts import read_json, read_sealed, write_bytes
from tensorbit.evaluate.results import Answers, Quality, SmokeResult
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.container import Container
from tensorbit.provenance import LayerResult, Provenance, WindowsResult
from tensorbit.report.findings import Findings, JobCost
from tensorbit.report.page import render_page
from tensorbit.report.summary import run_summary
from tensorbit.report.tables import run_tables, write_table


def report(
    container: Path,
    layers: Path,
    smoke: Path,
    quality: Path,
    evaluation: Path,
    page: Path,
    summary: Path,
    headline: Path,
    tables: list[Path],
    receipts: list[str],
    max_kl: float | None,
    min_kept: float | None,
    calibration: Path | None = None,
    dense_answers: Path | None = None,
    answers: Path | None = None,
) -> None:
    """Each of `tables` is named for what it holds. `receipts` give each job's time and memory."""
    provenance = Provenance.model_validate(Container(container).provenance)
    measured = Quality.read(quality)
    assessment = Assessment(
        quality=measured,
        dense_answers=_read_answers(dense_answers, measured),
        compressed_answers=_read_answers(answers, measured),
        recipe=provenance.recipe,
        max_kl=max_kl,
        min_kept=min_kept,
    )
    text_files = {"calibration": calibration, "evaluation": evaluation}
    findings = Findings(
        provenance=provenance,
        file_bytes=container.stat().st_size,
        assessment=assessment,
        smoke=SmokeResult.read(smoke),
        layers=[LayerResult.model_validate(row) for row in read_json(layers)],
        texts={use: WindowsResult.read(path) for use, path in text_files.items() if path},
        jobs=list(_job_costs(receipts)),
    )
    tables_by_name = run_tables(findings)
    for path in tables:
        write_table(path, tables_by_name[path.stem])
    findings.headline().write(headline)
    write_bytes(summary, run_summary(findings).encode())
    write_bytes(page, render_page(findings).encode())


def _read_answers(path: Path | None, quality: Quality) -> Answers:
    """There is no file if the run had no probes to ask."""
    if path:
        return Answers.read(path)
    return Answers(skipped="`probes` is none" if quality.is_language_model else "the model writes no text")


def _job_costs(receipts: list[str]) -> Iterator[JobCost]:
    for path in map(Path, dict.fromkeys(receipts)):
        receipt = read_sealed(path)
        if not receipt:
            continue
        # A job's folder is its name and its key, as in prune-1-ff72f53b5aa8. Merge's is named for the recipe.
        name = "merge" if receipt["stage"] == "merge" else path.parent.name.rpartition("-")[0]
        yield JobCost(name, receipt["seconds"], receipt["peak_bytes"])
