"""Sampling, pruning, rounding, distilling and decoding, on two blocks of Mistral-7B's shape. No workflow takes part."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_kernels import PATTERN, seconds
from benchmarks.synthetic import MISTRAL_7B, forms_of
from tensorbit.compress.block import BlockPruner, Settings
from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.compress.distill.trainer import Trainer
from tensorbit.compress.fisher import Fisher, FisherSums
from tensorbit.compress.rounder import Rounder
from tensorbit.compress.solved import by_magnitude
from tensorbit.compress.statistics import gather_block
from tensorbit.compress.storing import store_solved
from tensorbit.compress.strategies import STRATEGIES, sampled_window_count
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.container import Container
from tensorbit.formats.writer import write_container
from tensorbit.matmul import rough_dtype
from tensorbit.models import residency
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.number_formats import BY_BITS, Q4_K
from tensorbit.planning.form import Form
from tensorbit.runtime.engine import replay
from tensorbit.runtime.generic import GenericEngine
from tensorbit.targets import GGUF, TENSORBIT

BLOCKS = 2
SCALE = MISTRAL_7B["num_hidden_layers"] / BLOCKS
Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Bench:
    source: Path
    device: torch.device
    windows: int
    length: int

    def network(self, store: Container | None = None) -> Network:
        return Network(store or Checkpoint(self.source), self.device, rough_dtype(self.device))

    def tokens(self, count: int) -> torch.Tensor:
        return torch.randint(256, (count, self.length), generator=torch.Generator().manual_seed(0))

    def compressed(self, bits: int | None) -> Container:
        """Prune by magnitude, since speed does not depend on the values."""
        path = self.source.with_name(f"{bits}.tbm")
        if path.exists():
            return Container(path)
        network = self.network()
        forms = dict.fromkeys(network.block_layers(), Form(PATTERN, BY_BITS.get(bits)))
        solved = {layer: by_magnitude(Rounder(network, TENSORBIT, {}), layer, form) for layer, form in forms.items()}
        with write_container(path, {}) as writer:
            store_solved(writer, network, solved, forms)
            for name in network.store.entries.keys() - {name for layer in forms for name in layer.sources}:
                writer.copy(network.store, name)
            writer.add_file("config.json", network.store.files["config.json"]())
        return Container(path)

    def sampling(self) -> Rows:
        network = self.network()
        residency.load_whole(network)
        decoder = Decoder(network)
        decoder(self.tokens(1)[:, : self.length // 2])
        decoder.select([0] * self.windows, self.length)
        step = seconds(partial(decoder, self.tokens(self.windows)[:, :1]), self.device, 4)
        yield f"ms for a step of {self.windows} windows, half way", f"{1e3 * step:.1f}"
        yield "Minutes for Mistral-7B, extrapolated", f"{step * SCALE * self.length / 60:.1f}"

    @torch.no_grad()
    def block(self, bits: int | None) -> Rows:
        """Time the second block. The first has few windows, and only compiles the kernels."""
        for block, count in enumerate((2, self.windows)):
            network = self.network()
            streamer = Streamer(network, self.tokens(count))
            dense = streamer.embed()
            forms = dict.fromkeys(network.layers(block), Form(PATTERN, BY_BITS.get(bits)))
            began = time.perf_counter()
            with network.loaded(block):
                pruner = BlockPruner(
                    streamer, block, forms, {}, Settings(STRATEGIES["Iterative"], 0.3, Rounder(network, TENSORBIT, {}))
                )
                solved = pruner.run(dense, dense.clone())
        taken = time.perf_counter() - began
        assert max(result.error for result in solved.values()) < 1, "the solver did no better than zeros"
        yield f"Seconds, on {self.windows} x {self.length} tokens", f"{taken:.1f}"
        yield "Minutes for Mistral-7B, extrapolated", f"{taken * SCALE * BLOCKS / 60:.1f}"

    @torch.no_grad()
    def rounding(self) -> Rows:
        """Time the statistics of the second block, and one size from them. The first only compiles the kernel."""
        network = self.network()
        fisher_file = self.source.with_name("fisher.part")
        number_format = Q4_K if network.layers(0)[0].shape[1] % Q4_K.scales.column_multiple == 0 else BY_BITS[4]
        for block, count in enumerate((2, self.windows)):
            streamer = Streamer(network, self.tokens(count))
            states = streamer.embed()
            FisherSums(streamer).save(fisher_file)  # with no gradients, a loud token counts as an ordinary one
            began = time.perf_counter()
            with network.loaded(block):
                inputs = list(gather_block(streamer, block, states, Fisher(fisher_file)))
            gathered = time.perf_counter()
            formats = dict.fromkeys(network.layers(block), number_format)
            rounded = Rounder(network, GGUF, {}).round_dense(inputs, formats, set(formats))
        times = {"the statistics": gathered - began, "one size": time.perf_counter() - gathered}
        assert max(result.error for result in rounded.values()) < 0.2, "the solver did no better than 3 bits would"
        for name, taken in times.items():
            yield f"Seconds for {name} of a block, on {self.windows} x {self.length} tokens", f"{taken:.1f}"
            yield f"Minutes for {name} of Mistral-7B, extrapolated", f"{taken * SCALE * BLOCKS / 60:.1f}"

    @torch.no_grad()
    def rearranging(self) -> Rows:
        """Time the rearranging of one block. Random gradients cost what real ones do."""
        from tensorbit.compress.rearrange.block import Sample, rearrange

        network = self.network()
        streamer = Streamer(network, self.tokens(sampled_window_count(self.windows, self.length)))
        states = streamer.embed()
        gradients = torch.randn_like(states)
        forms = dict.fromkeys(network.layers(0), Form(PATTERN, BY_BITS[4]))
        began = time.perf_counter()
        with network.loaded(0):
            done, _ = rearrange(streamer, 0, forms, Sample(range(len(states)), states, gradients), seed=0)
        assert not done.notes, "a rearranged block computes something else"
        yield (
            "Minutes to rearrange Mistral-7B, extrapolated",
            f"{(time.perf_counter() - began) * SCALE * BLOCKS / 60:.1f}",
        )

    def distillation(self) -> Rows:
        windows = self.tokens(1)
        start = self.compressed(None)
        trainer = Trainer(self.network(start), self.network(), forms_of(start), windows, ProcessGroup(self.device))
        before = trainer.loss(windows)
        steps = itertools.count()
        step = seconds(lambda: trainer.step(windows, 1e-3, next(steps)), self.device, 3)
        assert trainer.loss(windows) < before, "the loss did not fall"
        yield "Tokens a second", f"{self.length / step:.0f}"

    def decoding(self) -> Rows:
        prompt = self.tokens(1)[0, :32].tolist()
        following = list(range(64))
        for bits in (None, 4):
            wanted = replay(GenericEngine(self.compressed(bits), torch.device("cpu"), 2), prompt, following[:4])
            engine = GenericEngine(self.compressed(bits), self.device, 2)
            for graphs in {False, engine.graphs}:
                engine.graphs = graphs
                found = replay(engine, prompt, following)[:5]
                assert abs(found - wanted).max() < 0.03 * (wanted.max() - wanted.min()), "the CPU gives other logits"
                rate = len(following) / seconds(partial(replay, engine, prompt, following), self.device, 1)
                mode = "as a graph" if engine.graphs else "plain"
                yield f"Tokens a second at {bits or 16} bits, {mode}", f"{rate:.0f}"
