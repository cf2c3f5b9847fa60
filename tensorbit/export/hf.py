"""Export a plain checkpoint, which transformers loads."""

from pathlib import Path

from tensorbit.artifacts import write_json
from tensorbit.dtypes import to_torch
from tensorbit.errors import TensorbitError, first_line
from tensorbit.export.staging import staged
from tensorbit.formats.checkpoint import INDEX
from tensorbit.formats.store import Store

SHARD_BYTES = 2 << 30


def export_hf(store: Store, folder: Path, card: str) -> None:
    """Every weight is written, with zeros for the pruned ones."""
    with staged(folder, store, card) as staging:
        _write_weights(store, staging)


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
