"""Lay a run's findings out as tables, and write them as TSV files."""

from pathlib import Path

import pandas as pd

from tensorbit.artifacts import write_bytes
from tensorbit.report.comparison import MB
from tensorbit.report.evidence import AnswerRow, answer_rows
from tensorbit.report.findings import Findings, recipe_settings

FORMULA_STARTS = "=", "+", "-", "@"


def run_tables(findings: Findings) -> dict[str, pd.DataFrame]:
    """Return each table under the name of its file."""
    layers = pd.DataFrame([layer.as_json() for layer in findings.layers])
    layers = layers.drop(columns="tensors").sort_index(axis="columns")
    forms = [findings.form(layer) for layer in findings.layers]
    layers["pattern"] = [str(form.pattern or "dense") for form in forms]
    layers["number_format"] = [form.number_format.name if form.number_format else "source" for form in forms]
    jobs = [(job.name, job.seconds, job.peak_bytes / MB) for job in findings.jobs]
    return {
        "quality": pd.DataFrame(findings.measures(), columns=["measure", "dense", "pruned"]),
        "answers": pd.DataFrame(answer_rows(findings.assessment), columns=AnswerRow._fields),
        "layers": layers,
        "stages": pd.DataFrame(jobs, columns=["job", "seconds", "peak_mb"]),
        "texts": pd.DataFrame([{"use": use, **text.record.as_json()} for use, text in findings.texts.items()]),
        "generated": pd.DataFrame([{"prompt": findings.smoke.prompt, "text": findings.smoke.text}]),
        "recipe": pd.DataFrame(recipe_settings(findings.provenance), columns=["setting", "value"]),
    }


def write_table(path: Path, table: pd.DataFrame) -> None:
    text = table.map(_escape_formula).to_csv(sep="\t", index=False, lineterminator="\r\n")
    write_bytes(path, text.encode())


def _escape_formula(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe keeps it text."""
    if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS):
        return f"'{cell}"
    return cell
