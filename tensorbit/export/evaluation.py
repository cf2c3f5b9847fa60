"""Find what was measured of a model, for its card: in a run's report, or in the saved output of `tensorbit eval`."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

from tensorbit.artifacts import file_digest, read_json, read_sealed
from tensorbit.errors import TensorbitError
from tensorbit.evaluate.results import Headline
from tensorbit.evaluate.verdict import MEANINGS
from tensorbit.report.evidence import RIGHT_ANSWERS, Measure


class Evaluation(NamedTuple):
    verdict: str
    measures: list[Measure]
    border: str | None  # the verdict that another seed could give
    headline: Headline | None = None  # of a run

    @property
    def meaning(self) -> str:
        return MEANINGS[self.verdict]

    @property
    def has_questions(self) -> bool:
        return any(RIGHT_ANSWERS in str(measure.name) for measure in self.measures)


def read_evaluation(file: Path) -> Evaluation:
    """`file` holds what `tensorbit eval --json` printed."""
    try:
        printed = read_json(file)
        measures = [Measure(name, _number(dense), _number(pruned)) for name, dense, pruned in printed["measures"]]
        border = printed.get("border") if printed.get("border") in MEANINGS else None
        if printed["verdict"] in MEANINGS:
            return Evaluation(printed["verdict"], measures, border)
    except (ValueError, LookupError, TypeError):
        pass
    raise TensorbitError(f"{file} holds no verdict. Save the output of `tensorbit eval --json` there.")


def _number(cell: str | float | None) -> float:
    """JSON has null for a measure that is not finite, and a table has an empty cell."""
    return math.nan if cell is None or cell == "" else float(cell)


def find_evaluation(model: Path, report: Path | None = None) -> Evaluation | None:
    """From this report's folder, or else the newest, if the run made exactly this file."""
    folder = model.resolve().parent
    receipt = read_sealed(folder / "receipt.json")
    model_digests = [sha256 for name, sha256 in receipt.get("files", {}).items() if name.endswith("/model.tbm")]
    if not model_digests or not model.is_file() or file_digest(model) not in model_digests:
        return None
    recipe_folder = folder.parent if receipt["stage"] == "distill" else folder
    tables = report.glob("quality.tsv") if report else recipe_folder.glob("report-*/quality.tsv")
    for table in sorted(tables, key=lambda path: path.stat().st_mtime, reverse=True):
        report_inputs = read_sealed(table.with_name("receipt.json")).get("inputs", {})
        headline = _headline(table.with_name("headline.json"))
        if headline and headline.verdict in MEANINGS and report_inputs.get("model") == receipt["digest"]:
            _, *rows = csv.reader(table.read_text("utf-8").splitlines(), delimiter="\t")
            measures = [Measure(name, _number(dense), _number(pruned)) for name, dense, pruned in rows]
            return Evaluation(headline.verdict, measures, headline.border, headline)
    return None


def _headline(file: Path) -> Headline | None:
    """It is None if the file is missing or damaged."""
    try:
        return Headline.read(file)
    except (OSError, ValueError):
        return None
