"""Run the workflow's evaluation in one call, for any two models. Nothing is written."""

import torch
from pydantic import ValidationError

from tensorbit.data.folders import list_folder
from tensorbit.data.probes import Probe
from tensorbit.data.samples import Samples, read_samples
from tensorbit.data.spread import spread
from tensorbit.errors import TensorbitError, warn
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.divergence import divergence, search_quality
from tensorbit.evaluate.shipped import open_runtime
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.store import Store
from tensorbit.machine import available_cores
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.models.tasks import IMAGES
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.provenance import Compression
from tensorbit.recipe import SELF, Recipe
from tensorbit.stages.check import require_suited
from tensorbit.stages.loading import open_judged, open_network
from tensorbit.stages.windows import text_seed
from tensorbit.storage import local_path
from tensorbit.writing.own_text import default_windows


def assess(source: Store, model: Store, recipe: Recipe, probes: list[Probe], exact_length: bool) -> Assessment:
    """Without `exact_length`, the windows shrink to fit a short context."""
    dense = open_network(source, recipe.device, exact=True)
    compressed = open_judged(model, recipe.device)
    if _output_meaning(dense) != _output_meaning(compressed):
        raise TensorbitError(
            f"{compressed.label} and {dense.label} have different tokens or labels. Give the model's own source."
        )
    if exact_length and dense.modality.causal and recipe.sequence_length > dense.context:
        raise TensorbitError(f"Lower --sequence-length to this model's {dense.context} positions.")

    count = recipe.samples("evaluation", dense.modality.task)
    held_out = _held_out_samples(dense, recipe, count, min(recipe.sequence_length, dense.context))
    samples = torch.from_numpy(held_out.values)
    if len(samples) < count:
        warn(f"{recipe.evaluation} gives only {len(samples)} of the {count} samples.")
    dense_streamer = Streamer(dense, samples)
    dense_final = dense_streamer.through("dense evaluation")
    threads = recipe.threads or available_cores()
    runner = open_runtime(compressed, threads)
    quality = divergence(dense_streamer, dense_final, compressed, runner, held_out.labels, held_out.kinds)
    if held_out.searches:
        quality = quality.replace(retrieval=search_quality(held_out.searches, dense, compressed, runner))
    del runner  # before the probes load a model of their own

    dense_answers = ask(open_network(source, recipe.device), probes, "dense probes")
    if dense_answers.skipped:
        compressed_answers = dense_answers
    else:
        compressed_answers = ask(open_judged(model, recipe.device), probes, "probes", threads)
    return Assessment(quality, dense_answers, compressed_answers, _compression(model), recipe.max_kl, recipe.min_kept)


def _compression(model: Store) -> Compression | None:
    """Another tool's file does not say how it was compressed."""
    try:
        return Compression.model_validate(model.provenance.get("recipe"))
    except ValidationError:
        return None


def _output_meaning(network: Network) -> tuple[object, ...]:
    """Return the labels and tokens that two models must share for their outputs to be compared."""
    config = network.model.config
    if network.modality.task == IMAGES:
        return (config.id2label,)
    tokens = config.get_text_config().vocab_size, Vocabulary(network.store).tokenizer.get_vocab()
    if network.modality.causal:
        return tokens
    return network.modality.task, config.id2label, *tokens


def _held_out_samples(dense: Network, recipe: Recipe, count: int, length: int) -> Samples:
    if recipe.evaluation.lower() == SELF:
        require_suited(dense, SELF, "--text")
        network = open_network(dense.store, recipe.device)
        seed = text_seed(recipe.seed, "evaluation")
        return default_windows(network, count, length, seed, "evaluation")
    path = local_path(recipe.evaluation)
    if not path.exists():
        raise TensorbitError(f"There is no file {path}. Check --text.")
    kind, files = list_folder(path) if path.is_dir() else ("text", [path])
    require_suited(dense, kind, "--text")
    if kind == "images":
        files = spread(files, count)
    return read_samples(dense.store, files, kind, recipe.text_column, count, length, avoid=0, held_out=True)
