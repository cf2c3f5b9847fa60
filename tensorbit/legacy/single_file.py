"""Prune one safetensors file into the original's formats, by calling the workflow's own stages on it."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tensorbit
from tensorbit import kernels
from tensorbit.artifacts import file_digest, holding, try_lock
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.checkpoint import Checkpoint, model_files, side_files
from tensorbit.formats.container import Container
from tensorbit.formats.diff import compare
from tensorbit.formats.overwriting import occupied
from tensorbit.formats.store import Store
from tensorbit.formats.tb01 import Original
from tensorbit.formats.tb01_writer import original_config, write_tbm
from tensorbit.formats.verify import require_finite, verify_store
from tensorbit.models.source import ensure_tokenizer
from tensorbit.pipeline.making import DOWNLOAD, PLAN, PRUNE, VERIFY
from tensorbit.planning.globs import matches, require_matches
from tensorbit.planning.plan import Plan
from tensorbit.recipe import SELF, Recipe
from tensorbit.stages.download import Manifest
from tensorbit.stages.local import LocalRun
from tensorbit.stages.parts import open_parts

if TYPE_CHECKING:
    from tensorbit.models.network import Network

Tensors = Iterator[tuple[str, Entry, np.ndarray]]
WORK = ".work"  # inside the output, until it is written: a killed tb-prune resumes from it
# With no architecture to ask, names tell which tensors are no linear layers of a block, and which are GPT-2's Conv1D.
NOT_A_LAYER = r"embed|lm_head|wte|wpe|norm|router|\.gate\.weight$|classifier|pooler|bias$|mask"
CONV1D = r"\bh\.\d+\.(attn|mlp)\.c_"
PREPROCESSORS = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "preprocessor_config.json"}


def prune_file(
    file: Path,
    output: Path,
    recipe: Recipe,
    insist: bool,
    defaults: dict[str, Any],
    given: dict[str, Any],
    force: bool = False,
) -> Store:
    """`insist` refuses to fall back to magnitude. `defaults` and `given` describe the model for TB01."""
    if not file.is_file():
        raise TensorbitError(f"There is no file {file}. Give one .safetensors file.")
    weights = Checkpoint(file)
    folder = file.absolute().parent
    container = output / "model.tbm"
    obstacle = _why_not_calibrated(file, folder)
    if obstacle and insist:
        raise TensorbitError(f"EHAP needs activations, but {obstacle}. Put the whole model there, or use Magnitude.")
    if not force and container.is_file() and not _made_from(container, weights):
        raise occupied(container)
    lock = try_lock(output / WORK / ".lock")
    if lock is None:
        raise TensorbitError(f"Another tb-prune is writing to {output}. Wait for it, or choose another output.")
    with holding(lock):
        if obstacle:
            say(f"Pruning by magnitude, because {obstacle}.")
            weights.files = side_files(folder)
            tensors = _by_magnitude(weights, recipe)
            provenance = _lone_provenance(weights, recipe)
        else:
            tensors, provenance = _through_stages(weights, Checkpoint(folder), recipe, output / WORK)
        files = {name: read() for name, read in ensure_tokenizer(weights).files.items()}
        if "config.json" in files:
            description = {**original_config(weights.json("config.json")), **given}
        else:
            description = {**defaults, **given}
            provenance["original"] = description
        write_tbm(container, tensors, description, files, provenance, loose=True)
        verify_store(Original(output))
        written = Original(container)
        verify_store(written)
        shutil.rmtree(output / WORK)
    return written


def _made_from(container: Path, weights: Store) -> bool:
    """Whether a container is an earlier result for this file: the tensors that were not pruned are the file's."""
    with suppress(TensorbitError):
        earlier = Original(container)
        dense = {name for name, entry in earlier.entries.items() if not entry.pattern}
        same = all(difference.same for difference in compare(earlier, weights, 0) if difference.name in dense)
        return same and earlier.entries.keys() <= weights.entries.keys()
    return False


def _why_not_calibrated(file: Path, folder: Path) -> str | None:
    try:
        names = model_files(folder)
    except TensorbitError as error:
        return f"the rest of the model is not beside {file.name} ({str(error).split('. ')[0]})"
    if file.name not in names:
        return f"{file.name} is not one of the files of the model beside it"
    if PREPROCESSORS.isdisjoint(names):
        return f"no tokenizer lies beside {file.name}"
    return None


def _shards_by_file(network: "Network", whole: Checkpoint) -> dict[int, set[Path]]:
    """Each shard's first block, and the files that it lies in.

    A shard is a run of blocks in the same files, so a block that straddles two comes out the same for both.
    """
    files: dict[int, set[Path]] = defaultdict(set)
    for name, part in network.tensor_parts().items():
        files[part].add(whole.places[name][0])
    blocks = range(len(network.blocks))
    return {block: files[block] for block in blocks if block == 0 or files[block] != files[block - 1]}


def _through_stages(weights: Store, whole: Checkpoint, recipe: Recipe, work: Path) -> tuple[Tensors, dict[str, object]]:
    """Run the workflow's jobs for the shards that this file has a part of. A file with no block is only copied."""
    from tensorbit.models.network import OUTSIDE, Network

    network = Network(whole)
    file = weights.path.absolute()
    for name, part in network.tensor_parts().items():
        if part == OUTSIDE and name in weights.entries:
            require_finite(weights.read(name), weights.entries[name].dtype, name, weights.path)
    shards = _shards_by_file(network, whole)
    # Nothing is evaluated, but the check stage wants a text that suits the model.
    evaluation = SELF if network.modality.causal else recipe.calibration
    run = LocalRun(replace(recipe, model=str(whole.path), evaluation=evaluation), work, starts=list(shards))
    parts: list[Container] = []
    for files, prune, verify in zip(shards.values(), run.graph.of(PRUNE.name), run.graph.of(VERIFY.name), strict=True):
        if file in files:
            run.make(verify)
            parts += open_parts(run.make(prune))

    (download,) = run.graph.of(DOWNLOAD.name)
    (plan,) = run.graph.of(PLAN.name)
    all_files = sorted({place[0] for place in whole.places.values()})
    tied = network.tied_copies()
    provenance: dict[str, object] = {
        "tensorbit": tensorbit.__version__,
        "source": Manifest.read(run.make(download) / "source.json").source.as_json(),
        "recipe": plan.settings,
        "tied": tied,
        "part": [all_files.index(file) + 1, len(all_files)],
    }
    if parts:
        provenance["calibration"] = parts[0].provenance["calibration"]
        provenance["plan"] = Plan.read(run.make(plan) / "plan.json").digest
    weights.files = whole.files
    weights.path = whole.path
    stores: dict[str, Store] = {name: weights for name in weights.entries if name not in tied}
    stores |= {name: part for part in parts for name in part.entries if name in stores}
    return ((name, store.entries[name], store.read(name)) for name, store in stores.items()), provenance


def _by_magnitude(weights: Store, recipe: Recipe) -> Tensors:
    pattern = recipe.sparsity
    assert pattern is not None
    require_matches(recipe.ignore, list(weights.entries))
    if recipe.keep_dense:
        raise TensorbitError("--keep-dense measures the whole model. Put it beside the file, or leave the flag out.")
    for name, entry in weights.entries.items():
        require_finite(weights.read(name), entry.dtype, name, weights.path)
    for name, entry in weights.entries.items():
        values = weights.read(name)
        is_conv1d = len(entry.shape) == 2 and re.search(CONV1D, name) is not None
        pruned = replace(entry, pattern=pattern, transposed=is_conv1d)
        if not _is_layer(name, entry) or any(matches(glob, name) for glob in recipe.ignore):
            yield name, entry, values
        elif pruned.packable:
            yield name, pruned, pruned.from_matrix(kernels.select(pruned.to_matrix(values), pattern))
        else:
            say(f"{name} stays dense: its type or its {pruned.matrix[1]} inputs do not suit {pattern}.")
            yield name, entry, values


def _is_layer(name: str, entry: Entry) -> bool:
    holds_matrices = len(entry.shape) == 2 or (len(entry.shape) == 3 and "experts" in name)
    return holds_matrices and not re.search(NOT_A_LAYER, name)


def _lone_provenance(weights: Store, recipe: Recipe) -> dict[str, object]:
    """A config, if there is one, is all that ties a lone file to its fellows."""
    config = weights.path.with_name("config.json")
    source = None
    if config.is_file():
        source = {"name": "the model of a lone file", "files": {config.name: file_digest(config)}}
    numbered = re.search(r"-(\d+)-of-(\d+)\.safetensors$", weights.path.name)
    return {
        "tensorbit": tensorbit.__version__,
        "source": source,
        "recipe": replace(recipe, method="magnitude").compression().as_json(),
        "part": [int(numbered[1]), int(numbered[2])] if numbered else None,
    }
