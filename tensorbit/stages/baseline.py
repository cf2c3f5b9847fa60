"""Measure the dense model, once for all recipes: its last hidden states, and its speed."""

from pathlib import Path

from tensorbit.artifacts import write_json
from tensorbit.formats.arrays import save_array
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.task import Task
from tensorbit.runtime.model import Model
from tensorbit.runtime.timing import decoding_speed


def run(task: Task) -> list[Path]:
    network = task.network(exact=True)
    final = save_array(task.out / "final.part", Streamer(network, task.windows()).through("dense evaluation"))
    speed = None if network.vision else decoding_speed(Model(task.source(), threads=task.threads))
    write_json(task.out / "speed.json", {"tokens_per_second": speed})
    return [final, task.out / "speed.json"]
