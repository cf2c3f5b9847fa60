"""Prune one shard: a range of blocks, each stored in a part of its own as soon as it is done.

A killed job goes on after its last part. It brings the hidden states back by running the finished blocks
forward from the latest snapshot, which is rare, since a large model's states take gigabytes.
"""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorbit
from tensorbit.artifacts import write_json
from tensorbit.compress.block import BlockPruner, Settings, Solved, relax
from tensorbit.compress.selection import dense_reasons
from tensorbit.compress.storing import store_by_magnitude, store_solved
from tensorbit.compress.strategies import strategy_of
from tensorbit.cpu.heap import release_freed_pages
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.arrays import load_array, save_arrays
from tensorbit.formats.container import Container
from tensorbit.formats.writer import write_container
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Product
from tensorbit.models.reading import read_matrix
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.pipeline.task import Task
from tensorbit.progress import Progress

SNAPSHOT_SECONDS = 120.0


def run(task: Task) -> list[Path]:
    shard = _Shard(task)
    parts = [*([OUTSIDE] if task.settings["shard"] == 0 else []), *shard.blocks]
    finished = next((index for index, part in enumerate(parts) if not shard.load(shard.path(part))), len(parts))
    if finished:
        say(f"prune shard {task.settings['shard']}: keeping {finished} of {len(parts)} finished parts.")
    progress = Progress(f"prune shard {task.settings['shard']}", len(parts), finished)
    for part in parts[finished:]:
        shard.prune(part)
        release_freed_pages()
        progress.advance()
    shard.snapshot.unlink(missing_ok=True)
    write_json(task.out / "shard.json", {"parts": [shard.path(part).name for part in parts]})
    return [task.out / "shard.json", *map(shard.path, parts)]


class _Shard:
    def __init__(self, task: Task) -> None:
        self.task, self.network, self.recipe = task, task.network(), task.settings["recipe"]
        self.strategy = strategy_of(self.recipe["method"], self.recipe.get("strategy"))
        self.pattern = Pattern.parse(self.recipe["sparsity"])
        self.blocks = task.shard_blocks(task.settings["shard"], len(self.network.blocks))
        harm = task.record("ranking", "harm.json") if "ranking" in task.job.needs else None
        self.reasons = dense_reasons(self.network, self.pattern, self.recipe["ignore"], self.recipe["keep_dense"], harm)
        self.provenance = {
            "tensorbit": tensorbit.__version__,
            "source": task.record("source", "source.json")["source"],
            "recipe": self.recipe,
            "calibration": task.record("windows", "windows.json")["record"] if "windows" in task.job.needs else None,
            "tied": self.network.tied_copies(),
        }
        self.snapshot = task.out / "snapshot.part"
        self.streamer: Streamer | None = None

    def path(self, part: int) -> Path:
        return self.task.out / ("outside.part" if part == OUTSIDE else f"block-{part}.part")

    def load(self, path: Path) -> Container | None:
        """A file that an earlier attempt finished, from the same inputs."""
        with suppress(OSError, TensorbitError):
            found = Container(path)
            found.check_bytes()
            if all(found.provenance.get(key) == value for key, value in self.provenance.items()):
                return found
        return None

    def prune(self, part: int) -> None:
        network = self.network
        layers = [] if part == OUTSIDE else network.layers(part)
        chosen = [layer for layer in layers if layer not in self.reasons]
        network.require_finite(part)
        solving = self.strategy.calibrated and part != OUTSIDE
        solved = self._solve(part, chosen) if solving else {}
        with write_container(
            self.path(part), {**self.provenance, "part": [part + 2, len(network.blocks) + 1]}
        ) as writer:
            if solving:
                store_solved(writer, network, solved, self.pattern)
                errors = {layer: result.error for layer, result in solved.items()}
            else:
                errors = store_by_magnitude(writer, network, chosen, self.pattern)
            skipped = {*self.provenance["tied"], *(name for layer in chosen for name in layer.sources)}
            for name, home in network.tensor_parts().items():
                if home == part and name not in skipped:
                    writer.copy(network.store, name)
            notes = self.reasons | {layer: result.note for layer, result in solved.items()}
            writer.provenance["layers"] = [self._row(part, x, errors.get(x), notes.get(x, "")) for x in layers]
        if solving and part + 1 in self.blocks and time.monotonic() > self.next_snapshot:
            self._save_snapshot(part + 1)

    def _row(self, block: int, layer: Layer, error: float | None, note: str) -> dict[str, Any]:
        short = layer.name.removeprefix(f"{self.network.prefix}.{block}.")
        facts = {"block": block, "layer": short, "tensors": layer.sources, "weights": layer.count}
        return {**facts, "pruned": error is not None, "error": error, "note": note}

    def _solve(self, block: int, chosen: list[Layer]) -> dict[Layer, Solved]:
        if self.streamer is None:
            self.streamer = self._restore(block)
        settings = Settings(self.pattern, self.strategy, self.recipe["damping"], self.recipe["seed"])
        gradient = self.task.gradient(block) if self.strategy.gradients else None
        with self.network.loaded(block):
            return BlockPruner(self.streamer, block, chosen, settings).run(self.dense, self.pruned, gradient)

    def _restore(self, block: int) -> Streamer:
        """Bring both streams to the input of `block`."""
        streamer, start = Streamer(self.network, self.task.windows()), self.blocks.start
        snapshot = self.load(self.snapshot)
        if snapshot and snapshot.provenance["block"] <= block:
            start = snapshot.provenance["block"]
            self.dense, self.pruned = (
                streamer.empty_states().copy_(torch.from_numpy(snapshot.read(name))) for name in ("dense", "pruned")
            )
        else:
            saved = self.task.input("states") / f"states-{start}.part"
            self.dense = streamer.empty_states().copy_(torch.from_numpy(load_array(saved)))
            self.pruned = streamer.empty_states().copy_(self.dense)
        for done in range(start, block):
            streamer.run(done, self.dense)
            with self.network.loaded(done, partial(self._stored_product, Container(self.path(done)))):
                streamer.advance(done, self.pruned)
            relax(streamer, self.pruned, self.dense)
        self.next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
        return streamer

    def _stored_product(self, part: Container, layer: Layer) -> Product:
        weight = read_matrix(part, layer, self.network.device).to(self.network.precision)
        return partial(linear, weight=weight, bias=layer.bias)

    def _save_snapshot(self, block: int) -> None:
        began = time.monotonic()
        save_arrays(self.snapshot, {"dense": self.dense, "pruned": self.pruned}, {**self.provenance, "block": block})
        self.next_snapshot = time.monotonic() + max(SNAPSHOT_SECONDS, 30 * (time.monotonic() - began))
