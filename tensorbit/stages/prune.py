"""Prune one shard: a range of blocks, each stored in a part of its own as soon as it is done.

A killed job goes on after its last part. It brings the hidden states back by running the finished blocks
forward from the latest snapshot, which is rare, since a large model's states take gigabytes.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorbit
from tensorbit.artifacts import read_json, write_json
from tensorbit.compress.block import BlockPruner, Settings, Solved, by_magnitude, relax
from tensorbit.compress.selection import Form, dense_reasons, forms, tables
from tensorbit.compress.storing import store_by_magnitude, store_solved, store_table
from tensorbit.compress.strategies import strategy_of
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.formats.writer import write_container
from tensorbit.machine import release_freed_pages
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer, read_matrix
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import parse_sparsity
from tensorbit.progress import Progress
from tensorbit.stages.loading import Shards, load_gradient, load_tensor, open_network, shard_blocks
from tensorbit.stages.work import Work

SNAPSHOT_SECONDS = 120.0


def prune(
    model: Path,
    manifest: Path,
    parts: Path,
    recipe: dict[str, Any],
    shards: Shards,
    shard: int,
    device: str,
    work: Work,
    windows: Path | None = None,
    text: Path | None = None,
    states: Path | None = None,
    gradients: Path | None = None,
    harm: Path | None = None,
) -> None:
    """`text` describes the `windows`. A strategy needs only some of the optional inputs."""
    network = open_network(open_source(model), device)
    provenance = {
        "tensorbit": tensorbit.__version__,
        "source": read_json(manifest)["source"],
        "recipe": recipe,
        "calibration": read_json(text)["record"] if text else None,
        "tied": network.tied_copies(),
        **({"towers": network.tower_weights()} if network.towers else {}),
    }
    blocks = shard_blocks(shards, len(network.blocks))[shard]
    job = _Shard(
        network, blocks, provenance, parts, work, windows, states, gradients, read_json(harm) if harm else None
    )
    wanted = [*([OUTSIDE] if shard == 0 else []), *blocks]
    finished = next((index for index, part in enumerate(wanted) if not job.load(job.path(part))), len(wanted))
    if finished:
        say(f"prune shard {shard}: keeping {finished} of {len(wanted)} finished parts.")
    progress = Progress(f"prune shard {shard}", len(wanted), finished)
    for part in wanted[finished:]:
        job.prune(part)
        release_freed_pages()
        progress.advance()
    job.snapshot.unlink(missing_ok=True)
    write_json(parts / "shard.json", {"parts": [job.path(part).name for part in wanted]})


@dataclass
class _Shard:
    network: Network
    blocks: range
    provenance: dict[str, Any]
    folder: Path
    work: Work
    windows: Path | None
    states: Path | None
    gradients: Path | None
    harm: dict[str, float] | None

    def __post_init__(self) -> None:
        self.recipe = recipe = self.provenance["recipe"]
        self.strategy = strategy_of(recipe["method"], recipe.get("strategy"))
        self.pattern = parse_sparsity(recipe["sparsity"])
        self.reasons = dense_reasons(self.network, self.pattern, recipe["ignore"], recipe["keep_dense"], self.harm)
        self.forms = forms(self.network, self.pattern, recipe.get("bits"), self.reasons)
        self.tables = tables(self.network)
        self.snapshot = self.folder / "snapshot.part"
        self.streamer: Streamer | None = None

    def path(self, part: int) -> Path:
        return self.folder / ("outside.part" if part == OUTSIDE else f"block-{part}.part")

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
        chosen = {layer: self.forms[layer] for layer in layers if layer in self.forms}
        network.require_finite(part)
        solving = self.strategy.calibrated and part != OUTSIDE
        solved = self._solve(part, chosen) if solving else {}
        if not solving and "bits" in self.recipe:
            solved = {layer: by_magnitude(network.matrix(layer), form) for layer, form in chosen.items()}
        with write_container(
            self.path(part), {**self.provenance, "part": [part + 2, len(network.blocks) + 1]}
        ) as writer:
            if solved or not self.pattern:
                store_solved(writer, network, solved, chosen)
                errors = {layer: result.error for layer, result in solved.items()}
            else:
                errors = store_by_magnitude(writer, network, list(chosen), self.pattern)
            skipped = {*self.provenance["tied"], *(name for layer in chosen for name in layer.sources)}
            for name, home in network.tensor_parts().items():
                if home == part and name not in skipped:
                    bits = self.recipe.get("table_bits") if name in self.tables else None
                    store_table(writer, network, name, bits) if bits else writer.copy(network.store, name)
            notes = self.reasons | {layer: result.note for layer, result in solved.items() if result.note}
            writer.provenance["layers"] = [self._row(part, x, errors.get(x), notes.get(x, "")) for x in layers]
            self.work.confirm()
        self.work.keep(self.path(part))
        if solving and part + 1 in self.blocks and time.monotonic() > self.next_snapshot:
            self._save_snapshot(part + 1)

    def _row(self, block: int, layer: Layer, error: float | None, note: str) -> dict[str, Any]:
        short = layer.name.removeprefix(f"{self.network.prefix}.{block}.")
        facts = {"block": block, "layer": short, "tensors": layer.sources, "weights": layer.count}
        pattern, bits = self.forms.get(layer, (None, None))
        return {**facts, "pruned": bool(pattern), **({"bits": bits} if bits else {}), "error": error, "note": note}

    def _solve(self, block: int, chosen: dict[Layer, Form]) -> dict[Layer, Solved]:
        if self.streamer is None:
            self.streamer = self._restore(block)
        settings = Settings(self.strategy, self.recipe["damping"], self.recipe["seed"])
        gradient = load_gradient(self.gradients, block) if self.strategy.gradients else None
        with self.network.loaded(block):
            return BlockPruner(self.streamer, block, chosen, settings).run(self.dense, self.pruned, gradient)

    def _restore(self, block: int) -> Streamer:
        """Bring both streams to the input of `block`."""
        assert self.windows is not None and self.states is not None
        streamer, start = Streamer(self.network, load_tensor(self.windows)), self.blocks.start
        snapshot = self.load(self.snapshot)
        if snapshot and snapshot.provenance["block"] <= block:
            start = snapshot.provenance["block"]
            self.dense, self.pruned = (
                streamer.empty_states().copy_(torch.from_numpy(snapshot.read(name))) for name in ("dense", "pruned")
            )
        else:
            self.dense = streamer.empty_states().copy_(load_tensor(self.states / f"states-{start}.part"))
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
        self.work.keep(self.snapshot)
        self.next_snapshot = time.monotonic() + max(SNAPSHOT_SECONDS, 30 * (time.monotonic() - began))
