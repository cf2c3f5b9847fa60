"""Compare the compressed model with the dense one: on the held-out windows, and in speed."""

from pathlib import Path

from tensorbit.evaluate.divergence import divergence
from tensorbit.evaluate.speed import decoding_speeds
from tensorbit.formats.container import Container
from tensorbit.matmul import tf32
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.provenance import WindowsResult
from tensorbit.runtime.runner import Runner
from tensorbit.stages.loading import load_tensor, open_network


@tf32()
def evaluate(
    model: Path, container: Path, windows: Path, text: Path, final: Path, quality: Path, device: str, threads: int
) -> None:
    samples = load_tensor(windows)
    dense = Streamer(open_network(open_source(model), device, exact=True), samples)
    compressed = Streamer(open_network(Container(container), device, exact=True), samples)
    result = divergence(dense, load_tensor(final), compressed, WindowsResult.read(text).labels)
    if result.is_language_model:
        runners = [Runner(open_source(model), threads=threads), Runner(Container(container), threads=threads)]
        dense_speed, speed = decoding_speeds(runners)
        result = result.replace(dense_tokens_per_second=dense_speed, tokens_per_second=speed, threads=threads)
    result.write(quality)
