"""Prune one safetensors file into the original's formats, by calling the workflow's own stages on it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import tensorbit
from tensorbit import kernels
from tensorbit.artifacts import file_digest, holding, try_lock
from tensorbit.compress.globs import matches, require_matches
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
from tensorbit.legacy.shards import Shards
from tensorbit.models.source import ensure_tokenizer
from tensorbit.recipe import SELF, Recipe

Tensors = Iterator[tuple[str, Entry, np.ndarray]]
WORK = ".work"  # inside the output, until it is written: a killed tb-prune resumes from it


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
    own, folder = Checkpoint(file), file.absolute().parent
    obstacle = _why_not_calibrated(file, folder)
    if obstacle and insist:
        raise TensorbitError(f"EHAP needs activations, but {obstacle}. Put the whole model there, or use Magnitude.")
    if not force and (earlier := output / "model.tbm").is_file() and not _made_from(earlier, own):
        raise occupied(earlier)
    lock = try_lock(output / WORK / ".lock")
    if lock is None:
        raise TensorbitError(f"Another tb-prune is writing to {output}. Wait for it, or choose another output.")
    with holding(lock):
        if obstacle:
            say(f"Pruning by magnitude, because {obstacle}.")
            own.files = side_files(folder)
            tensors, provenance = _by_magnitude(own, recipe), _lone_provenance(own, recipe)
        else:
            tensors, provenance = _through_stages(own, Checkpoint(folder), recipe, output / WORK)
        files = {name: read() for name, read in ensure_tokenizer(own).files.items()}
        description = {**(original_config(own.json("config.json")) if "config.json" in files else defaults), **given}
        if "config.json" not in files:
            provenance["original"] = description
        write_tbm(output / "model.tbm", tensors, description, files, provenance, loose=True)
        verify_store(Original(output))
        verify_store(written := Original(output / "model.tbm"))
        shutil.rmtree(output / WORK)
    return written


def _made_from(earlier: Path, own: Store) -> bool:
    """Whether a container is an earlier result for this file: the tensors that were not pruned are its own."""
    with suppress(TensorbitError):
        theirs = Original(earlier)
        dense = {name for name, entry in theirs.entries.items() if not entry.pattern}
        same = all(found.same for found in compare(theirs, own, 0) if found.name in dense)
        return same and theirs.entries.keys() <= own.entries.keys()
    return False


def _why_not_calibrated(file: Path, folder: Path) -> str | None:
    try:
        names = model_files(folder)
    except TensorbitError as error:
        return f"the rest of the model is not beside {file.name} ({str(error).split('. ')[0]})"
    if file.name not in names:
        return f"{file.name} is not one of the files of the model beside it"
    if not {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "preprocessor_config.json"} & set(names):
        return f"no tokenizer lies beside {file.name}"
    return None


def _through_stages(own: Store, whole: Checkpoint, recipe: Recipe, work: Path) -> tuple[Tensors, dict[str, Any]]:
    """A shard is a run of blocks that lie in the same files, so a block that straddles two files
    comes out the same for both."""
    from tensorbit.models.network import OUTSIDE, Network

    network = Network(whole)
    parts, homes = network.tensor_parts(), [set[Path]() for _ in network.blocks]
    for name, part in parts.items():
        if part != OUTSIDE:
            homes[part].add(whole.places[name][0])
    starts = [block for block in range(len(homes)) if block == 0 or homes[block] != homes[block - 1]]
    recipe = replace(recipe, model=str(whole.path), evaluation=SELF if network.modality.causal else recipe.calibration)
    shards = Shards(replace(recipe, evaluation_samples=1), work, starts)
    mine = [shard for shard, start in enumerate(starts) if own.path.absolute() in homes[start]]
    inputs, done = shards.calibrate() if mine else {}, list[Container]()  # a file with no block in it is only copied
    for shard in mine:
        shards.verify(shard, folder := shards.prune(shard, inputs))
        done += map(Container, sorted(folder.glob("block-*.part")))
    for name in (name for name in own.entries if parts[name] == OUTSIDE):
        require_finite(own.read(name), own.entries[name].dtype, name, own.path)
    holders = {name: part for part in done for name in part.entries}
    weights = sorted({path for path, _ in whole.places.values()})
    provenance = {"tensorbit": tensorbit.__version__, **shards.provenance(), "tied": network.tied_copies()}
    provenance |= {"calibration": done[0].provenance["calibration"]} if done else {}
    provenance["part"] = [weights.index(own.path.absolute()) + 1, len(weights)]
    own.files, own.path = whole.files, whole.path
    stores = {name: holders.get(name, own) for name in own.entries if name not in provenance["tied"]}
    return ((name, store.entries[name], store.read(name)) for name, store in stores.items()), provenance


def _by_magnitude(own: Store, recipe: Recipe) -> Tensors:
    """With no architecture to ask, names tell which tensors are a block's linear layers."""
    assert recipe.sparsity is not None
    require_matches(recipe.ignore, list(own.entries))
    if recipe.keep_dense:
        raise TensorbitError("--keep-dense measures the whole model. Put it beside the file, or leave the flag out.")
    for name, entry in own.entries.items():
        require_finite(own.read(name), entry.dtype, name, own.path)
    outer = r"embed|lm_head|wte|wpe|norm|router|\.gate\.weight$|classifier|pooler|bias$|mask"
    for name, entry in own.entries.items():
        conv1d = len(entry.shape) == 2 and bool(re.search(r"\bh\.\d+\.(attn|mlp)\.c_", name))  # GPT-2's
        pruned = replace(entry, pattern=recipe.sparsity, transposed=conv1d)
        wanted = len(entry.shape) == 2 + ("experts" in name and len(entry.shape) == 3) and not re.search(outer, name)
        if not wanted or any(matches(glob, name) for glob in recipe.ignore):
            yield name, entry, own.read(name)
        elif pruned.packable:
            yield (name, pruned, pruned.from_matrix(kernels.select(pruned.to_matrix(own.read(name)), recipe.sparsity)))
        else:
            say(f"{name} stays dense: its type or its {pruned.matrix[1]} inputs do not suit {recipe.sparsity}.")
            yield name, entry, own.read(name)


def _lone_provenance(own: Store, recipe: Recipe) -> dict[str, Any]:
    """A config, if there is one, is all that ties a lone file to its fellows."""
    config, numbered = (own.path.with_name("config.json"), re.search(r"-(\d+)-of-(\d+)\.safetensors$", own.path.name))
    source = (
        {"name": "the model of a lone file", "files": {config.name: file_digest(config)}} if config.is_file() else None
    )
    return {
        "tensorbit": tensorbit.__version__,
        "source": source,
        "recipe": replace(recipe, method="magnitude").pruning(),
        "part": [int(numbered[1]), int(numbered[2])] if numbered else None,
    }
