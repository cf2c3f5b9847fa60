"""The workflow's evaluation in one call, for any two models. Nothing is written."""

import numpy as np
import torch

from tensorbit.data.images import list_images
from tensorbit.data.own_text import sample_windows
from tensorbit.data.probes import Probe
from tensorbit.data.spread import spread
from tensorbit.errors import TensorbitError, warn
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.divergence import divergence
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.store import Store
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.recipe import SELF, Recipe
from tensorbit.stages.loading import open_network
from tensorbit.stages.windows import read_samples, text_seed
from tensorbit.storage import local_path


def assess(source: Store, model: Store, recipe: Recipe, probes: list[Probe], exact_length: bool) -> Assessment:
    """Without `exact_length`, windows shrink to a short context."""
    dense, compressed = (open_network(store, recipe.device, exact=True) for store in (source, model))
    _require_alike(dense, compressed)
    if exact_length and recipe.sequence_length > dense.context:
        raise TensorbitError(f"Lower --sequence-length to this model's {dense.context} positions.")
    samples = torch.from_numpy(_held_out(dense, recipe, min(recipe.sequence_length, dense.context)))
    if len(samples) < recipe.evaluation_samples:
        warn(f"{recipe.evaluation} gives only {len(samples)} of the {recipe.evaluation_samples} samples.")
    reference = Streamer(dense, samples)
    quality = divergence(reference, reference.through("dense evaluation"), Streamer(compressed, samples))
    theirs = ask(open_network(source, recipe.device), probes, "dense probes")
    ours = theirs if "skipped" in theirs else ask(open_network(model, recipe.device), probes, "probes")
    return Assessment(quality, theirs, ours, model.provenance.get("recipe", {}), recipe.max_kl, recipe.min_kept)


def _require_alike(dense: Network, compressed: Network) -> None:
    def outputs(network: Network) -> object:
        config = network.model.config
        if network.vision:
            return config.id2label
        return config.get_text_config().vocab_size, Vocabulary(network.store).tokenizer.get_vocab()

    if outputs(dense) != outputs(compressed):
        raise TensorbitError(
            f"{compressed.label} and {dense.label} have different tokens or labels. Give the model's own source."
        )


def _held_out(dense: Network, recipe: Recipe, length: int) -> np.ndarray:
    path, count, own = local_path(recipe.evaluation), recipe.evaluation_samples, recipe.evaluation.lower() == SELF
    if not own and not path.exists():
        raise TensorbitError(f"There is no file {path}. Check --text.")
    if dense.vision != (not own and path.is_dir()):
        raise TensorbitError(f"Give --text {'a folder of images' if dense.vision else 'a file'} for {dense.label}.")
    if own:
        network = open_network(dense.store, recipe.device)
        return sample_windows(network, count, length, text_seed(recipe.seed, "evaluation"), "evaluation").numpy()
    files, kind = (spread(list_images(path), count), "images") if dense.vision else ([path], "text")
    return read_samples(dense.store, files, kind, recipe.text_column, count, length, 0)
