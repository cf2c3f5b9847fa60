"""Whether a whole model fits in memory, and how many sequences then fit beside it."""

import torch

from tensorbit.machine import free_memory
from tensorbit.matmul import prepared
from tensorbit.models.attention import FOLDED, NARROW
from tensorbit.models.network import OUTSIDE, Network

CACHE_BYTES = 4 << 30  # the KV cache of one batch, unless a GPU has room for more
MOST_ROWS = 128  # on a CPU, where more outgrow its caches; a GPU takes four times as many


def weight_bytes(network: Network) -> int:
    return sum(entry.count for entry in network.store.entries.values()) * network.precision.itemsize


def _cache_bytes(network: Network) -> int:
    """Return the memory for one batch's KV cache.

    It follows the card's size and not its free memory, so that batches, and thus the text, are the same each time.
    """
    card = torch.cuda.mem_get_info(network.device)[1] if network.device.type == "cuda" else 0
    return max(CACHE_BYTES, (card - weight_bytes(network)) * 3 // 5)


def token_bytes(network: Network) -> int:
    """Return the size of one token's keys and values, in fp32."""
    config = network.model.config.get_text_config()
    sizes = config.to_dict()  # some attributes differ from block to block, and refuse to be read
    heads = sizes.get("num_attention_heads") or 1
    head_width = sizes.get("head_dim") or config.hidden_size // heads
    key_width = sizes.get("qk_head_dim") or head_width  # latent attention has two widths
    value_width = sizes.get("v_head_dim") or head_width
    kv_heads = sizes.get("num_key_value_heads") or heads
    return torch.float32.itemsize * kv_heads * (key_width + value_width) * len(network.blocks)


def batch_rows(network: Network, length: int) -> int:
    """Return how many sequences of `length` tokens to generate at once."""
    max_rows = MOST_ROWS
    row_bytes = token_bytes(network) * length
    if network.device.type == "cuda":
        max_rows *= 4
        if network.model.config._attn_implementation in (NARROW, FOLDED):
            row_bytes //= 2  # the cache is in 16 bits
    return min(max_rows, max(1, _cache_bytes(network) // row_bytes))


def fits(network: Network) -> bool:
    """Return whether all the weights and a KV cache fit in the device's free memory."""
    on_gpu = network.device.type == "cuda"
    free = torch.cuda.mem_get_info(network.device)[0] if on_gpu else free_memory()
    weights = weight_bytes(network)
    return weights * 1.1 + min(_cache_bytes(network), 4 * weights) < free


def load_whole(network: Network) -> None:
    """Load every part, with its matrices prepared for many products."""
    for part in range(OUTSIDE, len(network.blocks)):
        network.load(part, lambda layer: prepared(network.matrix(layer).to(network.precision), layer.bias))
