"""Compress one shard: a range of blocks, each stored in a part of its own as soon as it is done.

A killed job goes on after its last part. It brings the hidden states back by running the finished blocks
forward from the latest snapshot. Snapshots are rare, since a large model's states take gigabytes.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

import tensorbit
from tensorbit.compress.block import BlockPruner, Settings, relax
from tensorbit.compress.inventory import layer_forms
from tensorbit.compress.levels import Quantized, round_to_nearest
from tensorbit.compress.rearrange.block import Rearranged, Sample, rearrange
from tensorbit.compress.solved import Solved, by_magnitude
from tensorbit.compress.storing import store_by_magnitude, store_solved, store_table
from tensorbit.compress.strategies import strategy_of
from tensorbit.compress.tables import read_table, solve_table
from tensorbit.compress.trials import split_for_trials
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.formats.overlay import Overlay
from tensorbit.formats.writer import Writer, write_container
from tensorbit.machine import release_freed_pages
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer, read_matrix
from tensorbit.models.network import OUTSIDE, Product
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.number_formats import NumberFormat
from tensorbit.pipeline.definitions import ShardSettings
from tensorbit.pipeline.steps import planned_verb, shard_name
from tensorbit.planning.folding import Fold, find_folds
from tensorbit.planning.form import Form
from tensorbit.progress import Progress
from tensorbit.provenance import LayerResult, Provenance, WindowsResult
from tensorbit.stages.context import JobContext
from tensorbit.stages.download import Manifest
from tensorbit.stages.loading import load_gradient, load_tensor, load_windows, open_network, shard_blocks
from tensorbit.stages.parts import ShardIndex
from tensorbit.targets import TARGETS

SNAPSHOT_SECONDS = 120.0  # at least, between two
SNAPSHOT_PAUSE = 30  # likewise, in units of a snapshot's own time


def prune(job: JobContext[ShardSettings]) -> None:
    shard = _Shard(job)
    label = f"{planned_verb(shard.plan)} {shard_name(job.request.job)}"
    parts = list(shard.blocks)
    if job.settings.shard == 0:
        parts.insert(0, OUTSIDE)
    finished = 0
    while finished < len(parts) and shard.open_finished(shard.path(parts[finished])):
        finished += 1
    if finished:
        say(f"{label}: keeping {finished} of {len(parts)} finished parts.")
    progress = Progress(label, len(parts), finished)
    for part in parts[finished:]:
        shard.compress(part)
        release_freed_pages()
        progress.advance()
    shard.snapshot.unlink(missing_ok=True)
    ShardIndex(parts=[shard.path(part).name for part in parts]).write(job.output / "shard.json")


@dataclass
class _Streams:
    """The hidden states of the calibration windows, at the input of the next block."""

    dense: Tensor
    compressed: Tensor
    next_snapshot: float


class _Shard:
    """A part is a block's number, or OUTSIDE."""

    def __init__(self, job: JobContext[ShardSettings]) -> None:
        settings = job.settings
        self.job = job
        self.recipe = settings.recipe
        self.plan = job.plan()
        self.strategy = strategy_of(self.recipe.method, self.recipe.strategy)
        self.store = Overlay(open_source(job.source))  # which holds one rearranged block at a time
        self.network = open_network(self.store, job.device)
        self.blocks = shard_blocks(settings.shards, len(self.network.blocks))[settings.shard]
        self.provenance = self._provenance()
        self.snapshot = job.output / "snapshot.part"
        self.streams: _Streams | None = None

    def _provenance(self) -> Provenance:
        calibration = None
        if self.job.has("windows"):
            calibration = WindowsResult.read(self.job.input("windows", "windows.json")).record
        provenance = Provenance(
            tensorbit=tensorbit.__version__,
            source=Manifest.read(self.job.input("source", "source.json")).source,
            recipe=self.recipe,
            calibration=calibration,
            tied=self.network.tied_copies(),
        )
        return provenance.replace(towers=self.network.tower_weights()) if self.network.towers else provenance

    @cached_property
    def streamer(self) -> Streamer:
        return Streamer(self.network, load_windows(self.job))

    @cached_property
    def folds(self) -> dict[str, Fold] | None:
        """None if the target keeps column factors."""
        if TARGETS[self.recipe.target].has_factors:
            return None
        integers = {name for name, form in self.plan.tensors.items() if form.number_format}
        return find_folds(self.network.store, integers - set(self.provenance.tied))

    def path(self, part: int) -> Path:
        return self.job.output / ("outside.part" if part == OUTSIDE else f"block-{part}.part")

    def _marks(self, **more: object) -> dict[str, object]:
        """The provenance of one of this job's files."""
        return {**self.provenance.as_json(), "plan": self.plan.digest, **more}

    def open_finished(self, path: Path) -> Container | None:
        """A file that an earlier attempt finished, from the same inputs."""
        with suppress(OSError, TensorbitError):
            earlier = Container(path)
            earlier.check_bytes()
            marks = dict(earlier.provenance)
            if not self.job.request.model.is_state_space:
                marks.setdefault("plan", self.plan.digest)  # a release without plans followed the settings
            if all(marks.get(key) == value for key, value in self._marks().items()):
                return earlier
        return None

    def compress(self, part: int) -> None:
        network = self.network
        network.require_finite(part)
        layers = [] if part == OUTSIDE else network.layers(part)
        forms = layer_forms(self.plan, layers)
        rearranged = Rearranged()
        if part == OUTSIDE or not self.strategy.calibrated:
            solved = self._round_without_data(forms)
        else:
            self.streams = self.streams or self._restore(part)
            rearranged = self._rearrange(part, self.streams.dense)
            solved = self._solve(part, forms, self.streams)
        place = [part - OUTSIDE + 1, len(network.blocks) + 1]  # its number from 1, and how many there are
        with write_container(self.path(part), self._marks(part=place)) as writer:
            store_solved(writer, network, solved, forms)
            errors = {layer: result.error for layer, result in solved.items()}
            errors |= store_by_magnitude(writer, network, {x: form for x, form in forms.items() if x not in solved})
            self._store_the_rest(writer, part, stored={name for layer in forms for name in layer.sources})
            notes = rearranged.notes | {layer: result.note for layer, result in solved.items() if result.note}
            results = [
                self._result(part, layer, errors.get(layer), notes.get(layer), layer in rearranged.layers)
                for layer in layers
            ]
            writer.provenance["layers"] = [result.as_json() for result in results]
            self.job.confirm_inputs()
        self.job.keep(self.path(part))
        if self.streams and part + 1 in self.blocks and time.monotonic() > self.streams.next_snapshot:
            self._save_snapshot(self.streams, part + 1)

    def _round_without_data(self, forms: dict[Layer, Form]) -> dict[Layer, Solved]:
        """Layers that are only pruned by magnitude are left out: packing does that."""
        rounded = {layer: form for layer, form in forms.items() if form.number_format}
        return {layer: by_magnitude(self.network.matrix(layer), form) for layer, form in rounded.items()}

    def _rearrange(self, block: int, dense: Tensor) -> Rearranged:
        """From now on, the network reads this block in its new arrangement."""
        if not self.recipe.rearrange:
            return Rearranged()
        windows = split_for_trials(self.streamer.inputs).judging
        sample = Sample(windows, dense, load_gradient(self.job, block, role="trial gradients"))
        forms = layer_forms(self.plan, self.network.layers(block))
        with self.network.loaded(block):
            rearranged, tensors = rearrange(self.streamer, block, forms, sample, self.recipe.seed)
        self.store.replace(tensors)
        return rearranged

    def _solve(self, block: int, forms: dict[Layer, Form], streams: _Streams) -> dict[Layer, Solved]:
        settings = Settings(self.strategy, self.recipe.damping, self.recipe.seed, self.folds)
        gradient = load_gradient(self.job, block) if self.strategy.gradients else None
        with self.network.loaded(block):
            pruner = BlockPruner(self.streamer, block, forms, settings)
            return pruner.run(streams.dense, streams.compressed, gradient)

    def _store_the_rest(self, writer: Writer, part: int, stored: set[str]) -> None:
        """The tables, and all that is copied."""
        network = self.network
        for name, home in network.tensor_parts().items():
            if home != part or name in stored or name in self.provenance.tied:
                continue
            if number_format := self.plan.tensors[name].number_format:
                store_table(writer, network, name, self._round_table(name, number_format))
            else:
                writer.copy(network.store, name)

    def _round_table(self, name: str, number_format: NumberFormat) -> Quantized:
        """It is solved if the head's inputs have been measured."""
        table = read_table(self.network, name)
        if not self.job.has("measurements"):
            return round_to_nearest(table, number_format)
        grams = Container(self.job.input("measurements", "head.part"))
        gram = torch.from_numpy(grams.read(name)).to(table.device) if name in grams.entries else None
        return solve_table(table, gram, number_format, has_factors=self.folds is None or name in self.folds)

    def _result(self, block: int, layer: Layer, error: float | None, note: str | None, rearranged: bool) -> LayerResult:
        form = self.plan.tensors[layer.sources[0]]
        result = LayerResult(
            block=block,
            layer=layer.name.removeprefix(f"{self.network.prefix}.{block}."),
            tensors=list(layer.sources),
            weights=layer.count,
            pruned=form.pattern is not None,
            error=error,
            note=note or self.plan.dense_reasons.get(layer.sources[0], ""),
        )
        if rearranged:
            result = result.replace(rearranged=True)
        return result.replace(bits=form.bits) if form.number_format else result

    def _restore(self, block: int) -> _Streams:
        """Bring both streams to the input of `block`."""
        dense = self.streamer.empty_states()
        compressed = self.streamer.empty_states()
        snapshot = self.open_finished(self.snapshot)
        if snapshot and snapshot.provenance["block"] <= block:
            start = snapshot.provenance["block"]
            dense.copy_(torch.from_numpy(snapshot.read("dense")))
            compressed.copy_(torch.from_numpy(snapshot.read("pruned")))
        else:
            start = self.blocks.start
            dense.copy_(load_tensor(self.job.input("states", f"states-{start}.part")))
            compressed.copy_(dense)
        for done in range(start, block):
            self._rearrange(done, dense)
            self.streamer.run(done, dense)
            with self.network.loaded(done, partial(self._stored_product, Container(self.path(done)))):
                self.streamer.advance(done, compressed)
            relax(self.streamer, compressed, dense)
        return _Streams(dense, compressed, time.monotonic() + SNAPSHOT_SECONDS)

    def _stored_product(self, part: Container, layer: Layer) -> Product:
        weight = read_matrix(part, layer, self.network.device).to(self.network.precision)
        return partial(linear, weight=weight, bias=layer.bias)

    def _save_snapshot(self, streams: _Streams, block: int) -> None:
        began = time.monotonic()
        save_arrays(self.snapshot, {"dense": streams.dense, "pruned": streams.compressed}, self._marks(block=block))
        self.job.keep(self.snapshot)
        ended = time.monotonic()
        streams.next_snapshot = ended + max(SNAPSHOT_SECONDS, SNAPSHOT_PAUSE * (ended - began))
