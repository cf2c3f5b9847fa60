"""An estimate of config/mistral-7b.yaml on one H100, and of a GGUF file of that model. It measures nothing.

The stages' own code runs on meta tensors. Each operation is given the longest of its arithmetic, its memory
traffic and its launch. What the host does is reckoned from the sizes of the files.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.common import ROOT, print_table
from benchmarks.synthetic import MISTRAL_7B
from tensorbit import kernels, matmul
from tensorbit.compress import passes, solvers
from tensorbit.compress.block import BlockPruner, Settings
from tensorbit.compress.hessian import factored
from tensorbit.compress.moments import Moments
from tensorbit.compress.rounder import Rounder
from tensorbit.compress.strategies import sampled_window_count
from tensorbit.data.broad_text import OWN_SHARE
from tensorbit.encodings import Entry
from tensorbit.formats.llama import EMBEDDING, HEAD, Shape
from tensorbit.models import residency
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import Network
from tensorbit.models.rehearsal import PlaceholderStore
from tensorbit.models.streaming import Streamer
from tensorbit.planning.form import Form
from tensorbit.recipe import parse_recipes
from tensorbit.rounding_sweep import CHUNK
from tensorbit.targets import GGUF, TENSORBIT

# About 60% of the data sheet's rates, and 80% of its bandwidth.
RATES = {"bf16": 600e12, "tf32": 300e12, "fp32": 40e12, "factorisation": 10e12}
BANDWIDTH, UPLOAD, LAUNCH = 2.7e12, 10e9, 12e-6
HOST = 2e9  # bytes a second that are read, hashed, converted or written
START = 8.0  # seconds for a job to import torch and transformers, and to start CUDA
PROBE_STEPS = 250
SWEEP = 3e-3  # seconds for a launch of the rounding kernel, in which a thread takes some 200,000 steps in turn
CHUNK_LAUNCHES = 20  # of torch, around each of those
HOST_WEIGHTS = 8e7  # that numpy packs into a container, and then into a checked GGUF file, in a second
META, BLOCKS, aten = torch.device("meta"), MISTRAL_7B["num_hidden_layers"], torch.ops.aten
FACTORISATIONS = {
    aten.linalg_cholesky_ex: lambda a, **_: len(a) ** 3 / 3,
    aten.cholesky_inverse: lambda a, *_: 2 * len(a) ** 3 / 3,
    aten.cholesky_solve: lambda b, a, *_: 2 * len(a) * b.numel(),
}


def _bytes(*values: Any) -> int:
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tree_leaves(values) if isinstance(x, torch.Tensor))


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total, self.last = np.zeros(3), None  # operations, bytes and seconds

    def add(self, operations: float, moved: float, kind: str = "bf16", bandwidth: float = BANDWIDTH) -> None:
        self.total += operations, moved, max(operations / RATES[kind], moved / bandwidth, LAUNCH)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, func.overloadpacket
        if packet is aten.equal:
            return True
        if packet is aten._local_scalar_dense:  # all is finite, and nothing fails
            return self.last is not aten.any if args[0].dtype == torch.bool else 1.0
        out, self.last = func(*args, **kwargs), packet
        if func.is_view or packet is aten._unsafe_view or "empty" in str(packet):
            return out
        if packet in FACTORISATIONS:
            self.add(FACTORISATIONS[packet](*args, **kwargs), _bytes(args, out), "factorisation")
        elif packet in flop_registry:
            wide = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
            operations = flop_registry[packet](*(x for x in args if torch.is_tensor(x)), out_val=out)
            self.add(operations, _bytes(args, out), wide if args[0].dtype == torch.float32 else "bf16")
        elif packet is aten._to_copy and args[0].is_cpu:
            self.add(0, _bytes(out), bandwidth=UPLOAD)
        else:
            self.add(0, 2 * _bytes(out) if packet is aten.index else _bytes(args, out))
        return out

    def attend(self, query: Any, keys: Any, values: Any, mask: Any = None, **options: Any) -> Any:
        """One fused kernel, which only some forms get."""
        narrow = query.dtype == torch.bfloat16
        assert (narrow and mask is None) or query.shape[1] == keys.shape[1], "no fused kernel takes this"
        operations = 4 * query.numel() * keys.shape[2] / (1 + bool(options.get("is_causal")))
        self.add(2 * operations, _bytes(query, keys, values, query), "bf16" if narrow else "fp32")  # at half the rate
        return torch.empty_like(query)


def count(work: Callable[[], Any]) -> np.ndarray:
    with ExitStack() as stack, torch.no_grad(), Meter() as meter:
        stack.enter_context(patch.object(torch.nn.functional, "scaled_dot_product_attention", meter.attend))
        stack.enter_context(patch.object(kernels, "_run", lambda _, *given: meter.add(0, 2 * _bytes(given))))
        stack.enter_context(patch.object(matmul, "_cpu_has", lambda _: True))
        stack.enter_context(patch.object(solvers, "FEW_TOKENS", 0))  # the few windows here stand for many
        work()
    return meter.total


def network(precision: torch.dtype = torch.bfloat16, blocks: int = 1) -> Network:
    config = MISTRAL_7B | {"num_hidden_layers": blocks}
    shapes = Shape.of(config).tensors()
    entries = {name: Entry(shape, "bf16") for name, shape in (shapes | {HEAD: shapes[EMBEDDING]}).items()}
    return Network(
        PlaceholderStore(Path("7B"), "blank", entries, {"config.json": json.dumps(config).encode}), META, precision
    )


def _token_step(rows: int, length: int) -> np.ndarray:
    residency.load_whole(whole := network(blocks=BLOCKS))
    decoder = Decoder(whole)
    count(lambda: (decoder(torch.zeros(1, length // 2, dtype=torch.long)), decoder.select([0] * rows, length)))
    return count(lambda: decoder(torch.zeros(rows, 1, dtype=torch.long)).softmax(-1))


def _by_windows(work: Callable[[Streamer, Any], Any], windows: int, length: int, precision: torch.dtype) -> np.ndarray:
    """One block. Its cost is linear in the windows."""

    def run(few: int) -> None:
        streamer = Streamer(network(precision), torch.zeros(few, length, dtype=torch.long))
        states = streamer.empty_states()
        with streamer.network.loaded(0), patch.object(passes, "_spare_bytes", lambda _: 1.5 * states.nbytes):
            work(streamer, states)

    two, three = (count(lambda few=few: run(few)) for few in (2, 3))
    return two + (three - two) * (windows - 2)


def stages() -> Iterator[tuple[str, np.ndarray, float]]:
    """Each with its cost on the GPU, and its seconds on the host."""
    (recipe,) = parse_recipes(yaml.safe_load((ROOT / "config/mistral-7b.yaml").read_text()))
    (windows, held), length = (
        (recipe.samples(x, "language") for x in ("calibration", "evaluation")),
        recipe.sequence_length,
    )
    source = residency.weight_bytes(whole := network(blocks=BLOCKS))
    packed, stream, nothing = 0.58 * source, 4 * windows * length * MISTRAL_7B["hidden_size"], np.zeros(3)
    assert windows * length * residency.token_bytes(whole) / 2 < (80e9 - source) * 3 / 5, "the windows are one batch"

    def prune(streamer: Streamer, states: Any) -> None:
        chosen = dict.fromkeys(streamer.network.layers(0), Form(recipe.sparsity))
        BlockPruner(
            streamer, 0, chosen, {}, Settings(recipe.approach, recipe.damping, Rounder(streamer.network, TENSORBIT, {}))
        ).run(states, states.clone())

    @matmul.tf32()
    def forward(streamer: Streamer, states: Any) -> None:
        streamer.advance(0, states)

    yield "check, and hashing the download", nothing, 2 * START + source / HOST
    yield "sampling", length * (_token_step(windows, length) + _token_step(held, length)), 2 * (START + source / UPLOAD)
    skipped = BLOCKS - BLOCKS // recipe.shards
    yield (
        "calibrate",
        skipped * _by_windows(forward, windows, length, torch.bfloat16),
        START + 2 * recipe.shards * stream / HOST,
    )
    yield (
        "prune",
        BLOCKS * _by_windows(prune, windows, length, torch.bfloat16),
        recipe.shards * START + (source + 2 * packed) / HOST,
    )
    yield "verify, merge", nothing, START + 4 * packed / HOST
    yield "smoke", nothing, START + (2 * packed + 3 * source) / HOST
    yield "baseline, evaluate", 2 * BLOCKS * _by_windows(forward, held, length, torch.float32), 2 * START + 15
    yield "probes, report", 2 * PROBE_STEPS * _token_step(240, 200), 2 * (START + source / UPLOAD)


def rounding_stages() -> Iterator[tuple[str, np.ndarray, float]]:
    """For `max_size=4400MB target=gguf`, with the default text. The sweep and the gradients are reckoned, not run."""
    (recipe,) = parse_recipes({"max_size": "4400MB", "target": "gguf"})
    windows, length = recipe.samples("calibration", "language"), recipe.sequence_length
    source = residency.weight_bytes(network(blocks=BLOCKS))
    shapes = [layer.shape for layer in network().layers(0)]
    widths = [MISTRAL_7B["hidden_size"]] * 3 + [MISTRAL_7B["intermediate_size"]]
    hessian_bytes = BLOCKS * sum(width * (width + 4 * CHUNK) for width in widths)

    def hessians() -> None:
        for width in widths:
            moments = Moments(width, META, torch.bfloat16)
            moments.add(torch.empty(windows * length, width, dtype=torch.bfloat16, device=META))
            factored(moments.gram(), moments.tokens)

    def forward(count: int) -> np.ndarray:
        return BLOCKS * _by_windows(lambda streamer, states: streamer.advance(0, states), count, length, torch.bfloat16)

    feedback = BLOCKS * sum(rows * columns**2 for rows, columns in shapes)
    chunks = BLOCKS * sum(columns // CHUNK for _, columns in shapes)
    sweep = np.array([feedback, 0, feedback / RATES["bf16"] + chunks * (SWEEP + CHUNK_LAUNCHES * LAUNCH)])
    yield "check, and hashing the download", np.zeros(3), 2 * START + source / HOST
    yield "sampling", length * _token_step(round(OWN_SHARE * windows), length), START + source / UPLOAD
    yield "gradients", 4 * forward(sampled_window_count(windows, length)), 2 * START + 2 * source / HOST
    yield "statistics", forward(windows) + BLOCKS * count(hessians), START + (source + 2 * hessian_bytes) / HOST
    trials = len(GGUF.layer_formats + GGUF.superblock_formats) * sum(widths) / sum(columns for _, columns in shapes)
    yield "measure", trials * sweep * [0, 0, 1], START + (source + hessian_bytes) / HOST
    yield "one size, up to its file", sweep, 4 * START + (source + hessian_bytes) / HOST + source / 2 / HOST_WEIGHTS


def main() -> None:
    for found in (list(stages()), list(rounding_stages())):
        found.append(("All", sum(cost for _, cost, _ in found), sum(host for *_, host in found)))
        rows = [
            (name, f"{x[0] / 1e12:.0f}", f"{x[1] / 1e9:.0f}", f"{x[2]:.0f}", f"{host:.0f}") for name, x, host in found
        ]
        print_table(("Stage", "TFLOP", "GB moved", "GPU, s", "Host, s"), rows)
        print(f"\nAn estimate of {(found[-1][1][2] + found[-1][2]) / 60:.1f} minutes, without the download.")


if __name__ == "__main__":
    main()
