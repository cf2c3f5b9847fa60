"""Write the trained model, under the names and in the encodings of the one that it started from."""

from pathlib import Path
from typing import Any

from tensorbit.compress.distill.trainer import Trainer
from tensorbit.compress.distill.weights import Integers
from tensorbit.compress.inventory import layer_forms
from tensorbit.compress.solved import Solved
from tensorbit.compress.storing import store_solved
from tensorbit.encodings import Dense
from tensorbit.formats.writer import write_container
from tensorbit.models.layers import Layer


def _gathered(trainer: Trainer, block: int) -> dict[Layer, Solved]:
    """Every process must call this."""
    solved = {}
    for layer in (layer for layer in trainer.student.units[block].layers if layer in trainer.matrices):
        rows, join = trainer.matrices[layer][1], lambda own, count=layer.shape[0]: trainer.team.join(own, count)
        quantized = rows.quantized().with_rows(join) if isinstance(rows, Integers) else None
        mask = join(rows.kept).bool() if trainer.plan.tensors[layer.sources[0]].pattern else None
        solved[layer] = Solved(join(rows.weights()), mask, quantized)
    return solved


def save(trainer: Trainer, path: Path, provenance: dict[str, Any], trained: bool) -> None:
    """Unless `trained`, the weights are those of the start."""
    network, entries = trainer.student.network, trainer.entries
    blocks = (_gathered(trainer, block) for block in range(len(network.blocks) * trained))
    if trainer.team.rank:
        for _ in blocks:
            pass
        return
    with write_container(path, provenance) as writer:
        left = dict(entries)
        for solved in blocks:
            store_solved(writer, network, solved, layer_forms(trainer.plan, list(solved)))
            for name in {name for layer in solved for name in layer.sources}:
                del left[name]
        for name, entry in left.items():
            if trained and name in trainer.vectors:
                writer.add(name, Dense.encode(entry, trainer.vectors[name][1].weights().reshape(entry.shape)))
            else:
                writer.copy(network.store, name)
        for name, read in network.store.files.items():
            writer.add_file(name, read())
