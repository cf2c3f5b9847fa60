"""Write the trained model, under the names and in the encodings of the one that it started from."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.compress.distill.sharded_model import ShardedBlock
from tensorbit.compress.distill.trainer import Trainer
from tensorbit.compress.distill.weights import IntegerWeights
from tensorbit.compress.solved import Solved
from tensorbit.compress.storing import store_solved
from tensorbit.encodings import Dense
from tensorbit.formats.writer import write_container
from tensorbit.models.layers import Layer
from tensorbit.provenance import Provenance


def save_model(trainer: Trainer, path: Path, provenance: Provenance, use_trained: bool) -> None:
    """Write the trained weights, or else those of the start. Every process must call this, and the first writes."""
    network = trainer.student.network
    blocks = trainer.student.blocks if use_trained else []
    if trainer.group.rank != 0:
        for block in blocks:
            _gather_block(trainer, block)
        return
    with write_container(path, provenance.as_json()) as writer:
        written: set[str] = set()
        for block in blocks:
            solved = _gather_block(trainer, block)
            store_solved(writer, network, solved, trainer.forms)
            written.update(name for layer in solved for name in layer.sources)
        for name, entry in network.store.entries.items():
            if use_trained and name in trainer.vectors:
                vector = trainer.vectors[name].weights.as_stored()
                writer.add(name, Dense.encode(entry, vector.reshape(entry.shape)))
            elif name not in written:
                writer.copy(network.store, name)
        for name, read in network.store.files.items():
            writer.add_file(name, read())


def _gather_block(trainer: Trainer, block: ShardedBlock) -> dict[Layer, Solved]:
    """Put the block's trained layers together from every process's rows."""
    solved = {}
    for layer in block.layers:
        if layer not in trainer.matrices:
            continue
        weights = trainer.matrices[layer].weights
        gather = partial(trainer.group.gather_rows, count=layer.shape[0])
        quantized = None
        if isinstance(weights, IntegerWeights):
            quantized = weights.quantized().with_rows(partial(_gather_array, trainer.group, layer.shape[0]))
        mask = None if weights.mask is None else gather(weights.mask).bool()
        solved[layer] = Solved(gather(weights.as_stored()), mask, quantized)
    return solved


def _gather_array(group: ProcessGroup, count: int, local_rows: np.ndarray) -> np.ndarray:
    return group.gather_rows(torch.tensor(local_rows, device=group.device), count).cpu().numpy()
