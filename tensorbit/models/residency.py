"""Whether a whole model fits in memory, and how many sequences then fit beside it."""

from functools import partial

import torch
from torch import Tensor

from tensorbit.encodings import Dense, Entry
from tensorbit.machine import MOST_WIDENED_BYTES, free_memory
from tensorbit.matmul import prepared
from tensorbit.models.attention import FOLDED, NARROW
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product

# The KV cache of one batch takes half of what the weights do, within these, unless a GPU has room for more.
LEAST_CACHE_BYTES = 3 << 29
MOST_CACHE_BYTES = 4 << 30
MOST_ROWS = 128  # on a CPU, where more outgrow its caches; a GPU takes four times as many


def _bytes_in_precision(network: Network) -> int:
    return sum(entry.count for entry in network.store.entries.values()) * network.precision.itemsize


def keeps_stored_type(network: Network) -> bool:
    in_fp32 = network.device.type == "cpu" and network.precision == torch.float32
    return in_fp32 and _bytes_in_precision(network) > MOST_WIDENED_BYTES


def weight_bytes(network: Network) -> int:
    """Return the memory that `load_whole` takes."""
    if keeps_stored_type(network):
        return sum(entry.dense_bytes for entry in network.store.entries.values())
    return _bytes_in_precision(network)


def _cache_bytes(network: Network) -> int:
    """Return the memory for one batch's KV cache.

    It follows sizes and not the free memory, so that batches, and thus the text, are the same each time.
    """
    weights = weight_bytes(network)
    if network.device.type == "cuda":
        card = torch.cuda.mem_get_info(network.device)[1]
        return max(MOST_CACHE_BYTES, (card - weights) * 3 // 5)
    cache = min(MOST_CACHE_BYTES, max(LEAST_CACHE_BYTES, weights // 2))
    if keeps_stored_type(network):
        # Rows are counted as if the cache were in fp32. Here it is, so it would take twice what one in bf16 does.
        # A smaller batch costs little speed, since these products wait for arithmetic and not for memory.
        return cache * 2 // 3
    return cache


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
    product = _stored_product if keeps_stored_type(network) else _prepared_product
    for part in range(OUTSIDE, len(network.blocks)):
        network.load(part, partial(product, network))


def _prepared_product(network: Network, layer: Layer) -> Product:
    return prepared(network.matrix(layer).to(network.precision), layer.bias)


def _stored_product(network: Network, layer: Layer) -> Product:
    """By the runtime's kernel, which widens each weight as it reads it."""
    entry = Entry(layer.shape, network.store.entries[layer.sources[0]].dtype)
    multiply = Dense.encode(entry, network.matrix(layer)).product(0, layer.shape[0], torch.get_num_threads())

    def product(inputs: Tensor) -> Tensor:
        outputs = multiply(inputs.contiguous())
        return outputs if layer.bias is None else outputs + layer.bias

    return product
