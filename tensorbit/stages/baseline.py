"""Save the dense model's last hidden states on the held-out windows, once for all recipes."""

from pathlib import Path

from tensorbit.formats.arrays import save_array
from tensorbit.matmul import tf32
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.stages.loading import load_tensor, open_network


@tf32()
def baseline(model: Path, windows: Path, final: Path, device: str) -> None:
    network = open_network(open_source(model), device, exact=True)
    streamer = Streamer(network, load_tensor(windows))
    save_array(final, streamer.through("dense evaluation"))
