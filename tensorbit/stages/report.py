"""Gather a recipe's results into one page, its tables and a summary for the terminal."""

from pathlib import Path

from tensorbit.artifacts import read_json, read_sealed, write_bytes, write_json
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.container import Container
from tensorbit.report.findings import Findings
from tensorbit.report.page import render
from tensorbit.report.tables import write_table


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
    model = Container(container)
    unasked = {
        "skipped": "`probes` is none" if "dense_perplexity" in read_json(quality) else "the model writes no text"
    }
    dense, compressed = (read_json(path) if path else unasked for path in (dense_answers, answers))
    findings = Findings(
        provenance=model.provenance,
        size=container.stat().st_size,
        assessment=Assessment(read_json(quality), dense, compressed, model.provenance["recipe"], max_kl, min_kept),
        smoke=read_json(smoke),
        layers=read_json(layers),
        texts={role: read_json(x) for role, x in (("calibration", calibration), ("evaluation", evaluation)) if x},
        receipts={str(Path(path).parent): read_sealed(Path(path)) for path in receipts},
    )
    found = findings.tables()
    for path in tables:
        write_table(path, found[path.stem])
    write_json(headline, findings.headline())
    write_bytes(summary, findings.summary().encode())
    write_bytes(page, render(findings).encode())
