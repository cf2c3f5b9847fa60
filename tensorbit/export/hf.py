"""Export a plain checkpoint, which transformers loads."""

from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory

from tensorbit.artifacts import write_json
from tensorbit.export.safetensors_writer import write_safetensors
from tensorbit.export.staging import config_and_tokenizer_files, staged
from tensorbit.formats.checkpoint import INDEX
from tensorbit.formats.store import Store

SHARD_BYTES = 2 << 30


def check(store: Store) -> int:
    """A checkpoint holds any model."""
    return 0


def export(store: Store, folder: Path, documents: dict[str, bytes]) -> list[str]:
    """Every weight is written, with zeros for the pruned ones."""
    split = split_state_dict_into_shards_factory(
        store.entries,
        get_storage_size=lambda entry: entry.dense_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    with staged(folder, config_and_tokenizer_files(store) | documents) as staging:
        for file, names in split.filename_to_tensors.items():
            write_safetensors(staging / file, {name: store.entries[name] for name in names}, map(store.read, names))
        if split.is_sharded:
            write_json(staging / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    return []
