"""The workflow's evaluation in one call, for any two models. Nothing is written."""

import torch

from tensorbit.data.folders import list_folder
from tensorbit.data.own_text import sample_windows
from tensorbit.data.probes import Probe
from tensorbit.data.samples import Samples, read_samples
from tensorbit.data.spread import spread
from tensorbit.errors import TensorbitError, warn
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.divergence import divergence
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.store import Store
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.models.tasks import IMAGES
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.recipe import SELF, Recipe
from tensorbit.stages.check import require_suited
from tensorbit.stages.loading import open_network
from tensorbit.stages.windows import text_seed
from tensorbit.storage import local_path


def assess(source: Store, model: Store, recipe: Recipe, probes: list[Probe], exact_length: bool) -> Assessment:
    """Without `exact_length`, windows shrink to a short context."""
    dense, compressed = (open_network(store, recipe.device, exact=True) for store in (source, model))
    _require_alike(dense, compressed)
    if exact_length and dense.modality.causal and recipe.sequence_length > dense.context:
        raise TensorbitError(f"Lower --sequence-length to this model's {dense.context} positions.")
    count = recipe.samples("evaluation", dense.modality.task)
    held_out = _held_out(dense, recipe, count, min(recipe.sequence_length, dense.context))
    if len(samples := torch.from_numpy(held_out.values)) < count:
        warn(f"{recipe.evaluation} gives only {len(samples)} of the {count} samples.")
    reference = Streamer(dense, samples)
    quality = divergence(
        reference, reference.through("dense evaluation"), Streamer(compressed, samples), held_out.labels
    )
    theirs = ask(open_network(source, recipe.device), probes, "dense probes")
    ours = theirs if "skipped" in theirs else ask(open_network(model, recipe.device), probes, "probes")
    return Assessment(quality, theirs, ours, model.provenance.get("recipe", {}), recipe.max_kl, recipe.min_kept)


def _require_alike(dense: Network, compressed: Network) -> None:
    def outputs(network: Network) -> object:
        config = network.model.config
        if network.modality.task == IMAGES:
            return config.id2label
        labels = None if network.modality.causal else (network.modality.task, config.id2label)
        return labels, config.get_text_config().vocab_size, Vocabulary(network.store).tokenizer.get_vocab()

    if outputs(dense) != outputs(compressed):
        raise TensorbitError(
            f"{compressed.label} and {dense.label} have different tokens or labels. Give the model's own source."
        )


def _held_out(dense: Network, recipe: Recipe, count: int, length: int) -> Samples:
    path = local_path(recipe.evaluation)
    if recipe.evaluation.lower() == SELF:
        require_suited(dense, SELF, "--text")
        network, seed = open_network(dense.store, recipe.device), text_seed(recipe.seed, "evaluation")
        return Samples(sample_windows(network, count, length, seed, "evaluation").numpy())
    if not path.exists():
        raise TensorbitError(f"There is no file {path}. Check --text.")
    kind, files = list_folder(path) if path.is_dir() else ("text", [path])
    require_suited(dense, kind, "--text")
    files = spread(files, count) if kind == "images" else files
    return read_samples(dense.store, files, kind, recipe.text_column, count, length, 0)
