"""Text that the model writes itself, from its start token, at temperature 1."""

import psutil
import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.progress import Progress, duration, size

CACHE_BYTES = 4 << 30  # the KV cache of one batch, unless a GPU has room for more
STREAM_RATE = 1e9  # bytes a second at which weights that do not fit are read, again for every token
PATIENCE = 1800  # seconds


def _batch_size(network: Network, length: int) -> int:
    config = network.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return max(1, _cache_bytes(network) // (8 * width * len(network.blocks) * length))


def _cache_bytes(network: Network) -> int:
    """From the card's size and not its free memory, so that batches, and thus the text, are the same each time."""
    card = torch.cuda.mem_get_info(network.device)[1] if network.device.type == "cuda" else 0
    return max(CACHE_BYTES, (card - _weight_bytes(network)) // 3)


def _weight_bytes(network: Network) -> int:
    return sum(entry.count for entry in network.store.entries.values()) * network.precision.itemsize


def _fits(network: Network) -> bool:
    on_gpu = network.device.type == "cuda"
    room = torch.cuda.mem_get_info(network.device)[0] if on_gpu else psutil.virtual_memory().available
    return _weight_bytes(network) * 1.1 + min(_cache_bytes(network), 4 * _weight_bytes(network)) < room


def require_feasible(network: Network, count: int, length: int, setting: str) -> None:
    seconds = -(-count // _batch_size(network, length)) * length * _weight_bytes(network) / STREAM_RATE
    if seconds > PATIENCE and not _fits(network):
        raise TensorbitError(
            f"The model's {size(_weight_bytes(network))} do not fit in memory, so sampling text from it would "
            f"take about {duration(seconds)}. Set `{setting}` to a text file."
        )


def sample_windows(network: Network, start: int, count: int, length: int, seed: int, setting: str) -> Tensor:
    require_feasible(network, count, length, setting)
    if _fits(network):
        for part in range(OUTSIDE, len(network.blocks)):
            network.load(part)
    else:
        network.load_on_demand()
    draws = torch.rand(count, length, generator=torch.Generator().manual_seed(seed)).to(network.device)
    windows = torch.full((count, length), start, device=network.device)
    step = _batch_size(network, length)
    progress = Progress(f"sample {setting} text", -(-count // step) * (length - 1))
    for rows, chances in zip(windows.split(step), draws.split(step), strict=True):
        decode = network.decoder(length)
        for position in range(1, length):
            mass = decode(rows[:, position - 1 : position]).softmax(-1).cumsum(-1)
            if not mass[:, -1].isfinite().all():
                network.require_finite()
                raise TensorbitError("The model's logits hold NaN or infinity. Check that it runs in transformers.")
            rows[:, position] = torch.searchsorted(mass, chances[:, position, None] * mass[:, -1:])[:, 0]
            progress.advance()
    return windows.cpu()
