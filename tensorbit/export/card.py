"""Write the model card: where a model comes from, how it was made, and what it lost."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError

from tensorbit.artifacts import file_digest, read_json, read_sealed
from tensorbit.errors import TensorbitError, warn
from tensorbit.evaluate.results import Headline
from tensorbit.evaluate.verdict import MEANINGS
from tensorbit.export.staging import SOURCE_CARD
from tensorbit.formats.checkpoint import CARD, LICENCES
from tensorbit.formats.store import Store
from tensorbit.provenance import Provenance
from tensorbit.report.evidence import RIGHT_ANSWERS, Measure
from tensorbit.report.findings import recipe_settings
from tensorbit.report.weights import Weights, tensor_groups

INHERITED_KEYS = "license", "license_name", "license_link", "language", "pipeline_tag"
EMPTY: tuple[object, ...] = "", "~", "null", [], {}
LIBRARIES = {"gguf": "gguf", "onnx": "onnx", "onnx-fp32": "onnx"}  # as the Hub names them


class Evaluation(NamedTuple):
    verdict: str
    meaning: str
    measures: list[Measure]
    border: str | None  # the verdict that another seed could give

    @property
    def has_questions(self) -> bool:
        return any(RIGHT_ANSWERS in str(measure.name) for measure in self.measures)


def model_card(store: Store, evaluation_file: Path | None, export_format: str, repository: str | None = None) -> str:
    """`evaluation_file` holds what `tensorbit eval --json` printed.

    With a `repository`, the card is that of a container, and of any export that lies beside it.
    """
    evaluation = _read_evaluation(evaluation_file) if evaluation_file else _find_report(store.path)
    if not evaluation:
        warn("The card gives no quality, since no run's report lies beside the model. Give --evaluation.")
    provenance = _provenance(store)

    metadata = _inherited_metadata(store)
    if provenance and provenance.source.revision:  # the source is on the Hub
        metadata["base_model"] = provenance.source.name
    metadata["library_name"] = "tensorbit" if repository else LIBRARIES.get(export_format, "transformers")
    metadata["tags"] = ["tensorbit"]

    environment = Environment(
        loader=PackageLoader("tensorbit.export", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["code"] = _code_span
    body = environment.get_template("card.md").render(
        source=store.source_name,
        weights=Weights.of(store.entries.values()),
        tensor_groups=tensor_groups(store.entries),
        licence=metadata.get("license_name") or metadata.get("license"),
        licence_files=[name for name in store.files if re.fullmatch(LICENCES, name)],
        source_card=SOURCE_CARD if CARD in store.files else None,
        settings=recipe_settings(provenance) if provenance else [],
        evaluation=evaluation,
        repository=repository,
        export_format=export_format,
    )
    return f"---\n{yaml.safe_dump(metadata)}---\n\n{body}"


def _provenance(store: Store) -> Provenance | None:
    """Another tool's file has none, and a lone file that tb-prune pruned has only a part."""
    try:
        return Provenance.model_validate(store.provenance)
    except ValidationError:
        return None


def _code_span(value: object) -> str:
    """Quote a value so that neither Markdown nor HTML in it has any effect."""
    text = " ".join(str(value).split()).replace("|", "\\|").replace("<", "\u2039")
    backtick_runs = re.findall("`+", text)
    if not backtick_runs:
        return f"`{text}`"
    fence = max(backtick_runs, key=len) + "`"
    return f"{fence} {text} {fence}"


def _inherited_metadata(store: Store) -> dict[str, object]:
    """Take the licence and the like from the YAML header of the source's card, if it has a sound one."""
    if CARD not in store.files:
        return {}
    try:
        header = REGEX_YAML_BLOCK.search(store.files[CARD]().decode("utf-8-sig"))
        metadata = yaml.load(header[2], yaml.BaseLoader) if header else None  # all is text, so Norwegian stays `no`
    except (UnicodeError, yaml.YAMLError):
        return {}
    if not isinstance(metadata, dict):
        return {}
    return {key: value for key, value in metadata.items() if key in INHERITED_KEYS and value not in EMPTY}


def _read_evaluation(file: Path) -> Evaluation:
    try:
        printed = read_json(file)
        measures = [Measure(name, _number(dense), _number(pruned)) for name, dense, pruned in printed["measures"]]
        border = printed.get("border") if printed.get("border") in MEANINGS else None
        return Evaluation(printed["verdict"], MEANINGS[printed["verdict"]], measures, border)
    except (ValueError, LookupError, TypeError) as error:
        raise TensorbitError(f"{file} holds no verdict. Save the output of `tensorbit eval --json` there.") from error


def _number(cell: str | float | None) -> float:
    """JSON has null for a measure that is not finite, and a table has an empty cell."""
    return math.nan if cell is None or cell == "" else float(cell)


def _find_report(model: Path) -> Evaluation | None:
    """Read the newest report of a run that made exactly this file."""
    folder = model.resolve().parent
    receipt = read_sealed(folder / "receipt.json")
    model_digests = [sha256 for name, sha256 in receipt.get("files", {}).items() if name.endswith("/model.tbm")]
    if not model_digests or not model.is_file() or file_digest(model) not in model_digests:
        return None
    recipe_folder = folder.parent if receipt["stage"] == "distill" else folder
    tables = recipe_folder.glob("report-*/quality.tsv")
    for table in sorted(tables, key=lambda path: path.stat().st_mtime, reverse=True):
        report_inputs = read_sealed(table.with_name("receipt.json")).get("inputs", {})
        headline = _headline(table.with_name("headline.json"))
        if headline and headline.verdict in MEANINGS and report_inputs.get("model") == receipt["digest"]:
            _, *rows = csv.reader(table.read_text("utf-8").splitlines(), delimiter="\t")
            measures = [Measure(name, _number(dense), _number(pruned)) for name, dense, pruned in rows]
            return Evaluation(headline.verdict, MEANINGS[headline.verdict], measures, headline.border)
    return None


def _headline(file: Path) -> Headline | None:
    """It is None if the file is missing or damaged."""
    try:
        return Headline.read(file)
    except (OSError, ValueError):
        return None
