"""The model card: where a model comes from, how it was made, and what it lost."""

import csv
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from jinja2 import Environment, PackageLoader, StrictUndefined

from tensorbit.artifacts import file_digest, read_json, read_record, read_sealed
from tensorbit.errors import TensorbitError, warn
from tensorbit.evaluate.verdict import MEANINGS
from tensorbit.export.staging import SOURCE_CARD
from tensorbit.formats.checkpoint import CARD, LICENCES
from tensorbit.formats.store import Store
from tensorbit.report.findings import recipe_rows

INHERITED = "license", "license_name", "license_link", "language", "pipeline_tag"


class Measured(NamedTuple):
    verdict: str
    rows: list[tuple[str, float, float]]


def model_card(store: Store, evaluation: Path | None, repository: str | None = None) -> str:
    """`evaluation` holds what `tensorbit eval --json` printed. With a `repository`, the card is a container's."""
    measured = _evaluated(evaluation) if evaluation else _reported(store.path)
    if not measured:
        warn("The card gives no quality, since no run's report lies beside the model. Give --evaluation.")
    data, recipe = _inherited(store), []
    with suppress(LookupError, TypeError, ValueError, AttributeError):  # another tool's file has none
        recipe = recipe_rows(store.provenance)
        data |= {"base_model": store.source_name} if store.provenance["source"]["revision"] else {}
    data |= {"library_name": "tensorbit" if repository else "transformers", "tags": ["tensorbit"]}
    entries = store.entries.values()
    environment = Environment(
        loader=PackageLoader("tensorbit.export", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = _as_text
    body = environment.get_template("card.md").render(
        source=store.source_name,
        patterns=sorted({str(entry.pattern) for entry in entries if entry.pattern}),
        bits=sorted({entry.bits for entry in entries if entry.bits}),
        licence=data.get("license_name") or data.get("license"),
        licences=[name for name in store.files if re.fullmatch(LICENCES, name)],
        source_card=SOURCE_CARD if CARD in store.files else None,
        recipe=recipe,
        measured=measured,
        meanings=MEANINGS,
        repository=repository,
    )
    return f"---\n{yaml.safe_dump(data)}---\n\n{body}"


def _as_text(value: Any) -> str:
    """A code span, in which neither Markdown nor HTML has any effect."""
    text = " ".join(str(value).split()).replace("|", "\\|").replace("<", "\u2039")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _inherited(store: Store) -> dict[str, Any]:
    with suppress(KeyError, UnicodeError, yaml.YAMLError, TypeError, AttributeError):
        header: Any = REGEX_YAML_BLOCK.search(store.files[CARD]().decode("utf-8-sig"))
        return {key: value for key, value in yaml.safe_load(header[2]).items() if key in INHERITED and value}
    return {}


def _evaluated(file: Path) -> Measured:
    try:
        found = read_json(file)
        MEANINGS[found["verdict"]]
        return Measured(found["verdict"], [(name, float(a), float(b)) for name, a, b in found["measures"]])
    except (ValueError, LookupError, TypeError) as error:
        raise TensorbitError(f"{file} holds no verdict. Save the output of `tensorbit eval --json` there.") from error


def _reported(file: Path) -> Measured | None:
    """From the newest report of a run that made exactly this file."""
    folder = file.resolve().parent
    made = read_sealed(folder / "receipt.json")
    models = [sha256 for name, sha256 in made.get("files", {}).items() if name.endswith("/model.tbm")]
    if not (models and file.is_file() and file_digest(file) in models):
        return None
    reports = (folder.parent if made["stage"] == "distill" else folder).glob("report-*/quality.tsv")
    for table in sorted(reports, key=lambda path: -path.stat().st_mtime):
        verdict = read_record(table.with_name("headline.json")).get("verdict")
        if verdict and read_sealed(table.with_name("receipt.json")).get("inputs", {}).get("model") == made["digest"]:
            _, *rows = csv.reader(table.read_text("utf-8").splitlines(), delimiter="\t")
            return Measured(verdict, [(name, float(dense), float(ours)) for name, dense, ours in rows])
    return None
