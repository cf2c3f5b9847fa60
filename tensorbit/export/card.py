"""Write the model card: where a model comes from, how to run it, how it was made, and what it lost."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError

from tensorbit.errors import warn
from tensorbit.evaluate.results import Contender
from tensorbit.export.evaluation import Evaluation
from tensorbit.export.exporters import made_for
from tensorbit.export.inherited import base_model, inherited_metadata, recommended_sampling
from tensorbit.export.staging import SOURCE_CARD, licence_documents
from tensorbit.formats.checkpoint import CARD, LICENCES
from tensorbit.formats.store import Store
from tensorbit.provenance import Provenance
from tensorbit.report.comparison import ComparisonView, comparison_view
from tensorbit.report.findings import Setting, recipe_settings
from tensorbit.report.weights import TensorGroup, Weights, tensor_groups

TAG = "tensorbit"  # by which `push` knows a repository of its own
PLOT = "comparison.svg"
LIBRARIES = {"gguf": "gguf", "onnx": "onnx", "onnx-fp32": "onnx", "tensorbit": "tensorbit"}  # as the Hub names them


class Published(NamedTuple):
    """One of the models that a card describes."""

    store: Store
    evaluation: Evaluation | None
    name: str  # of its file or folder, which holds no character that a shell or Markdown acts on
    tag: str = ""  # of a GGUF file that is named for one

    @property
    def weights(self) -> Weights:
        return Weights.of(self.store.entries.values())

    @property
    def tensor_groups(self) -> list[TensorGroup]:
        return tensor_groups(self.store.entries)

    @property
    def settings(self) -> list[Setting]:
        provenance = _provenance(self.store)
        return recipe_settings(provenance) if provenance else []

    @property
    def target(self) -> str:
        return made_for(self.store)


def documents(
    models: Sequence[Published], export_format: str, repository: str | None = None, container: str | None = None
) -> dict[str, bytes]:
    """The card, its plot, and the source's licence and card. `container` names a model.tbm beside a GGUF file."""
    store = models[0].store
    if not all(model.evaluation for model in models):
        warn("The card gives no quality, since no run's report lies beside the model. Give --evaluation.")
    metadata = inherited_metadata(store)
    if base := base_model(store):
        metadata["base_model"] = base
        if any(entry.bits for entry in store.entries.values()):
            metadata["base_model_relation"] = "quantized"
    metadata["library_name"] = LIBRARIES.get(export_format, "transformers")
    metadata["tags"] = [TAG]

    comparison = _comparison(models, export_format)
    environment = Environment(
        loader=PackageLoader("tensorbit.export", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["code"] = _code_span
    body = environment.get_template("card.md").render(
        source=store.source_name,
        models=models,
        licence=metadata.get("license_name") or metadata.get("license"),
        licence_files=[name for name in store.files if re.fullmatch(LICENCES, name)],
        source_card=SOURCE_CARD if CARD in store.files else None,
        sampling=recommended_sampling(store),
        comparison=comparison,
        plot=PLOT,
        repository=repository,
        container=container,
        export_format=export_format,
    )
    files = licence_documents(store) | {CARD: f"---\n{yaml.safe_dump(metadata)}---\n\n{body}".encode()}
    if comparison:
        files[PLOT] = comparison.plot.encode()
    return files


def _comparison(models: Sequence[Published], export_format: str) -> ComparisonView | None:
    """Only of files that were judged as they are published, and on the same text and probes."""
    contenders: list[Contender] = []
    for model in models:
        headline = model.evaluation.headline if model.evaluation else None
        if not headline or not headline.contenders or model.target != export_format:
            return None
        ours, *peers = headline.contenders
        contenders.append(ours.replace(name=model.name))
        contenders += [peer for peer in peers if peer not in contenders]
    if len({contender.judged_on for contender in contenders}) > 1:
        warn("The card has no comparison, since these models were judged on different texts or probes.")
        return None
    return comparison_view(contenders) if len(contenders) > 1 else None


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
