"""Measure the dense model, once for all recipes: its last hidden states, and its speed."""

from pathlib import Path

from tensorbit.artifacts import write_json
from tensorbit.formats.arrays import save_array
from tensorbit.models.streaming import Streamer
from tensorbit.models.tokenizer import open_source
from tensorbit.runtime.model import Model
from tensorbit.runtime.timing import decoding_speed
from tensorbit.stages.loading import load_tensor, open_network


def baseline(model: Path, windows: Path, final: Path, speed: Path, device: str, threads: int) -> None:
    network = open_network(open_source(model), device, exact=True)
    save_array(final, Streamer(network, load_tensor(windows)).through("dense evaluation"))
    measured = None if network.vision else decoding_speed(Model(open_source(model), threads=threads))
    write_json(speed, {"tokens_per_second": measured})
