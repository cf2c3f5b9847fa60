"""Write a pruned model in another tool's format."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorbit.artifacts import try_lock, write_bytes, write_json
from tensorbit.dtypes import DTYPES, decode, to_torch
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError, first_line, warn
from tensorbit.formats.checkpoint import CARD, INDEX, SIDE_FILES, papers
from tensorbit.formats.overwriting import require_apart, require_replaceable
from tensorbit.formats.store import Store
from tensorbit.formats.tb01_writer import original_config, write_tbm

SOURCE_CARD = "SOURCE_CARD.md"
STAGING = ".unfinished"
SHARD_BYTES = 2 << 30
ORIGINAL_TENSOR_LIMIT = 512


def export_hf(store: Store, folder: Path, card: str) -> None:
    """A plain checkpoint, with zeros for the pruned weights."""
    with staged(folder, store, card) as staging:
        _write_weights(store, staging)


def shared_papers(store: Store, card: str) -> dict[str, bytes]:
    """Our card, and the source's own under another name, with its licence and processor files."""
    kept = {SOURCE_CARD if name == CARD else name: store.files[name]() for name in papers(store.files)}
    return kept | {CARD: card.encode()}


@contextmanager
def staged(folder: Path, store: Store, card: str) -> Iterator[Path]:
    """A place for the weights. They move into `folder` with all other files, if the block ends without an error."""
    if folder.exists() and (not folder.is_dir() or any(path.name != STAGING for path in folder.iterdir())):
        raise TensorbitError(f"{folder} is in use. Choose a new or an empty folder.")
    staging = folder / STAGING  # what a killed export left there is overwritten
    if (lock := try_lock(staging / ".lock")) is None:
        raise TensorbitError(f"Another export is writing to {folder}. Wait for it, or choose another folder.")
    try:
        for leftover in staging.glob("[!.]*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield staging
        sides = {name: store.files[name]() for name in SIDE_FILES if name in store.files}
        for name, data in (sides | shared_papers(store, card)).items():
            write_bytes(staging / name, data)
        mode = (staging / "config.json").stat().st_mode
        for file in sorted(staging.glob("[!.]*"), key=lambda file: file.name == "config.json"):
            if file.is_file():
                file.chmod(mode)
            file.replace(folder / file.name)  # the config comes last: a folder that has it is whole
    finally:
        lock.release()
        shutil.rmtree(staging)


def _write_weights(store: Store, folder: Path) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    split = split_state_dict_into_shards_factory(
        store.entries,
        get_storage_size=lambda entry: entry.dense_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        tensors = {name: to_torch(store.read(name).copy(), store.entries[name].dtype) for name in names}
        try:
            save_file(tensors, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise TensorbitError(f"Cannot write {file}: {first_line(error)}. Check the free space.") from error
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def export_tb01(store: Store, path: Path, force: bool = False) -> None:
    """The original container, in fp32, the only type that the original runner loads."""
    path = path / "model.tbm" if path.is_dir() else path
    require_apart(path, [store])
    require_replaceable(path, store, force)
    if len(store.entries) > ORIGINAL_TENSOR_LIMIT:
        warn(f"The original runner loads {ORIGINAL_TENSOR_LIMIT} tensors at most; this has {len(store.entries)}.")

    def tensors() -> Iterator[tuple[str, Entry, np.ndarray]]:
        for name, entry in store.entries.items():
            plain = replace(entry, bits=None, transposed=entry.transposed and bool(entry.pattern))
            widened = replace(plain, dtype="fp32") if DTYPES[entry.dtype].infinity else plain
            yield name, widened, decode(store.read(name), entry.dtype)

    files = {name: read() for name, read in store.files.items()}
    write_tbm(path, tensors(), original_config(store.json("config.json")), files, store.provenance)
