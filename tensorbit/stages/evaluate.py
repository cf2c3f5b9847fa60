"""Compare the pruned model with the dense one: on the held-out windows, and in speed."""

from pathlib import Path
from typing import Any

from tensorbit.artifacts import read_json, write_json
from tensorbit.evaluate.divergence import divergence
from tensorbit.evaluate.speed import decoding_speeds
from tensorbit.formats.container import Container
from tensorbit.matmul import tf32
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.runtime.runner import Runner
from tensorbit.stages.loading import load_tensor, open_network


@tf32()
def evaluate(
    model: Path, container: Path, windows: Path, text: Path, final: Path, quality: Path, device: str, threads: int
) -> None:
    tokens = load_tensor(windows)
    dense, pruned = (
        Streamer(open_network(store, device, exact=True), tokens)
        for store in (open_source(model), Container(container))
    )
    found: dict[str, Any] = divergence(dense, load_tensor(final), pruned, read_json(text).get("labels", ()))
    if dense.network.modality.causal:
        speeds = decoding_speeds(
            [Runner(store, threads=threads) for store in (open_source(model), Container(container))]
        )
        found |= {"dense_tokens_per_second": speeds[0], "tokens_per_second": speeds[1], "threads": threads}
    write_json(quality, found)
