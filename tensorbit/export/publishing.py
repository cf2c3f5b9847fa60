"""Publish the models of a sweep together: each under a name of its own, with one card."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensorbit.artifacts import write_bytes
from tensorbit.errors import TensorbitError
from tensorbit.evaluate.results import Sweep
from tensorbit.export.card import Published
from tensorbit.export.evaluation import Evaluation, find_evaluation, read_evaluation
from tensorbit.export.exporters import exporter
from tensorbit.export.gguf import writer
from tensorbit.export.gguf.about import model_name
from tensorbit.export.gguf.modelfile import hub_files, modelfile
from tensorbit.export.gguf.tags import size_tags
from tensorbit.export.staging import licence_documents
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.targets import GGUF, TARGETS, TENSORBIT

SWEEP = "sweep.json"
SWEEP_FILES = (SWEEP, "comparison.tsv", "comparison.html")


class Judged(NamedTuple):
    store: Store
    evaluation: Evaluation | None


def open_models(
    paths: Sequence[Path], evaluation: Path | None, config: Path | None = None, tokenizer: Path | None = None
) -> list[Judged]:
    """Each path is a model, or a sweep's folder or table. The smallest model comes first."""
    reports: dict[Path, Path | None] = {}
    for path in paths:
        reports |= _members(path)
    if evaluation and len(reports) > 1:
        raise TensorbitError("--evaluation describes one model. Leave it out: each run's report is found by itself.")
    models = []
    for file, report in reports.items():
        store = open_runnable(file, config, tokenizer)
        models.append(Judged(store, read_evaluation(evaluation) if evaluation else find_evaluation(store.path, report)))
    if len({str(model.store.provenance.get("source")) for model in models}) > 1:
        raise TensorbitError("These models were made from different sources. Give each source a folder of its own.")
    return sorted(models, key=lambda model: _bits_per_weight(model.store))


def _members(path: Path) -> dict[Path, Path | None]:
    """Each model, with the report that belongs to the sweep."""
    for target in TARGETS.values():  # a run's export stands for the model that it was made from
        folder = Path(str(path).removesuffix(target.weights_file))
        if target.is_export and folder != path and (folder / "export/receipt.json").is_file():
            return {folder / TENSORBIT.weights_file: None}
    folder = path.parent if path.name in SWEEP_FILES else path
    if not (folder / "comparison.tsv").is_file():
        return {path: None}
    try:
        members = Sweep.read(folder / SWEEP).members
    except (OSError, ValueError):
        raise TensorbitError(
            f"{folder} does not list its models. Run the sweep's command again, and give the folder that it names."
        ) from None
    top = folder.resolve().parent
    return {top / member.model / TENSORBIT.weights_file: top / member.report for member in members}


def _bits_per_weight(store: Store) -> float:
    weights = sum(entry.count for entry in store.entries.values())
    return 8 * sum(map(store.stored_bytes, store.entries)) / max(1, weights)


def with_names(models: Sequence[Judged], export_format: str) -> list[Published]:
    """A GGUF file is named for its tag, and any other file or folder for its bits a weight."""
    stem = re.sub(r"[^\w.-]+", "_", model_name(models[0].store), flags=re.ASCII).strip(".-_")[:100] or "model"
    if export_format == GGUF.name:
        tags = size_tags([writer.matrices(model.store) for model in models])
        return [Published(*model, f"{stem}-{tag}.gguf", tag) for model, tag in zip(models, tags, strict=True)]
    labels = [f"{_bits_per_weight(model.store):.1f}bpw" for model in models]
    suffix = ".tbm" if export_format == TENSORBIT.name else ""
    published = []
    for index, (model, label) in enumerate(zip(models, labels, strict=True)):
        twin = f"-{labels[: index + 1].count(label)}" if labels.count(label) > 1 else ""
        published.append(Published(*model, f"{stem}-{label}{twin}{suffix}"))
    return published


def write_models(models: Sequence[Published], export_format: str, folder: Path) -> list[str]:
    """Returns notes on what the format could not keep."""
    notes = []
    for model in models:
        if export_format == TENSORBIT.name:
            shutil.copyfile(model.store.path, folder / model.name)
        elif export_format == GGUF.name:
            notes += writer.write_file(model.store, folder / model.name)
            name = Path(model.name).with_suffix(f".{writer.MODELFILE}") if len(models) > 1 else writer.MODELFILE
            write_bytes(folder / name, modelfile(Vocabulary(model.store), model.name).encode())
        else:
            notes += exporter(export_format).export(model.store, folder / model.name, licence_documents(model.store))
    if export_format == GGUF.name:
        for name, data in hub_files(Vocabulary(models[0].store)).items():
            write_bytes(folder / name, data)
    return list(dict.fromkeys(notes))
