"""Compress one shard: a range of blocks, each stored in a part of its own as soon as it is done.

A layer that is only rounded is solved from the dense model's statistics. For layers that are pruned, the calibration
windows pass through the shard in two streams, one dense and one compressed.

A killed job goes on after its last part. It brings the hidden states back by running the finished blocks
forward from the latest snapshot. Snapshots are rare, since a large model's states take gigabytes.
"""

import time
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

import tensorbit
from tensorbit.compress.block import BlockPruner, Settings, relax
from tensorbit.compress.inventory import layer_forms
from tensorbit.compress.rearrange.block import Rearranged, Sample, rearrange
from tensorbit.compress.rounder import RoundedLayer, Rounder
from tensorbit.compress.sensitivity import sampled_windows
from tensorbit.compress.solved import UNREACHED, Solved, by_magnitude, dequantized
from tensorbit.compress.storing import store_by_magnitude, store_solved, store_table
from tensorbit.compress.strategies import strategy_of
from tensorbit.compress.tables import round_table
from tensorbit.dtypes import torch_dtype
from tensorbit.errors import say
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.formats.overlay import Overlay
from tensorbit.formats.writer import Writer, write_container
from tensorbit.machine import release_freed_pages
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer, read_matrix
from tensorbit.models.network import OUTSIDE, Product
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.making import ShardSettings
from tensorbit.pipeline.steps import planned_verb, shard_name
from tensorbit.planning.folding import find_folds
from tensorbit.planning.form import Form
from tensorbit.progress import Progress
from tensorbit.provenance import LayerResult, Provenance, WindowsResult
from tensorbit.quantized import Quantized
from tensorbit.stages.context import JobContext
from tensorbit.stages.download import Manifest
from tensorbit.stages.loading import (
    load_gradient,
    load_head_statistics,
    load_states,
    load_statistics,
    load_tensor,
    load_windows,
    open_network,
    shard_blocks,
)
from tensorbit.stages.parts import ShardIndex, open_finished, part_name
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
        self.store = Overlay(job.open_source())  # which holds one rearranged block at a time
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
    def rounder(self) -> Rounder:
        integers = {name for name, form in self.plan.tensors.items() if form.number_format}
        folds = {} if self.recipe.gguf_base else find_folds(self.network.store, integers - set(self.provenance.tied))
        return Rounder(self.network, TARGETS[self.recipe.target], folds)

    def path(self, part: int) -> Path:
        return self.job.output / part_name(part)

    def _marks(self, **more: object) -> dict[str, object]:
        """The provenance of one of this job's files."""
        return {**self.provenance.as_json(), "plan": self.plan.digest, **more}

    def open_finished(self, path: Path) -> Container | None:
        """A file that an earlier attempt finished, from the same inputs."""
        # A release without plans followed the settings.
        assumed = {} if self.job.request.model.is_state_space else {"plan": self.plan.digest}
        return open_finished(path, self._marks(), assumed)

    def compress(self, part: int) -> None:
        network = self.network
        network.require_finite(part)
        layers = [] if part == OUTSIDE else network.layers(part)
        forms = layer_forms(self.plan, layers)
        rearranged = Rearranged()
        if self._needs_streams(part):
            self.streams = self.streams or self._restore(part)
            rearranged = self._rearrange(part, self.streams.dense)
        else:
            self.streams = None
        rounded = self._round_from_statistics(part, forms, outdated=rearranged.layers)
        left = {layer: form for layer, form in forms.items() if layer not in rounded}
        solved = self._solve(part, left, rounded, self.streams) if self.streams else self._round_without_data(left)
        place = [part - OUTSIDE + 1, len(network.blocks) + 1]  # its number from 1, and how many there are
        with write_container(self.path(part), self._marks(part=place)) as writer:
            matrices: dict[Layer, Solved | Quantized] = {layer: result.quantized for layer, result in rounded.items()}
            store_solved(writer, network, matrices | solved, forms)
            errors = {layer: result.error for layer, result in rounded.items()}
            errors |= {layer: result.error for layer, result in solved.items()}
            errors |= store_by_magnitude(writer, network, {x: form for x, form in left.items() if x not in solved})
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

    def _needs_streams(self, part: int) -> bool:
        """With statistics, the streams end at the shard's last block that is pruned."""
        if part == OUTSIDE or not self.job.has("states"):
            return False
        if not self.job.inputs("statistics"):
            return True
        later = [layer for block in range(part, self.blocks.stop) for layer in self.network.layers(block)]
        return any(form.pattern for form in layer_forms(self.plan, later).values())

    def _round_from_statistics(
        self, part: int, forms: dict[Layer, Form], outdated: set[Layer]
    ) -> dict[Layer, RoundedLayer]:
        """The layers that are not pruned. The statistics do not hold for `outdated` ones."""
        formats = {layer: form.number_format for layer, form in forms.items() if form.number_format}
        dense = {layer for layer in formats if not forms[layer].pattern} - outdated
        if not dense:
            return {}
        return self.rounder.round_dense(load_statistics(self.job, self.network, part), formats, dense)

    def _round_without_data(self, forms: dict[Layer, Form]) -> dict[Layer, Solved]:
        """Layers that are only pruned by magnitude are left out: packing does that."""
        rounded = {layer: form for layer, form in forms.items() if form.number_format}
        note = UNREACHED.format("rounded to nearest") if self.strategy.calibrated else ""
        return {layer: by_magnitude(self.rounder, layer, form, note) for layer, form in rounded.items()}

    def _rearrange(self, block: int, dense: Tensor) -> Rearranged:
        """From now on, the network reads this block in its new arrangement."""
        if not self.recipe.rearrange:
            return Rearranged()
        windows = sampled_windows(load_tensor(self.job.input("windows", "windows.part")))
        sample = Sample(windows, dense, load_gradient(self.job, block, role="sampled gradients"))
        forms = layer_forms(self.plan, self.network.layers(block))
        with self.network.loaded(block):
            rearranged, tensors = rearrange(self.streamer, block, forms, sample, self.recipe.seed)
        self.store.replace(tensors)
        return rearranged

    def _solve(
        self, block: int, forms: dict[Layer, Form], rounded: dict[Layer, RoundedLayer], streams: _Streams
    ) -> dict[Layer, Solved]:
        settings = Settings(self.strategy, self.recipe.damping, self.rounder, self.recipe.seed)
        weights = {}
        for layer, (quantized, _) in rounded.items():
            dtype = torch_dtype(self.store.entries[layer.sources[0]].dtype)
            weights[layer] = dequantized(quantized, dtype, self.network.device)
        gradient = load_gradient(self.job, block) if self.strategy.gradients else None
        with self.network.loaded(block):
            pruner = BlockPruner(self.streamer, block, forms, weights, settings)
            return pruner.run(streams.dense, streams.compressed, gradient)

    def _store_the_rest(self, writer: Writer, part: int, stored: set[str]) -> None:
        """The tables, and all that is copied."""
        network = self.network
        for name, home in network.tensor_parts().items():
            if home != part or name in stored or name in self.provenance.tied:
                continue
            if number_format := self.plan.tensors[name].number_format:
                head = load_head_statistics(self.job, network)
                store_table(writer, network, name, round_table(self.rounder, name, number_format, head))
            else:
                writer.copy(network.store, name)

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
            dense.copy_(load_states(self.job, start))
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
