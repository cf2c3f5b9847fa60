"""Attention as plain products. On a CPU, torch's fused kernel takes twice as long, backward pass included."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

CHUNKED_ATTENTION = "chunked_sdpa"
CHUNK_TOKENS = 128  # a chunk of queries skips all the keys after its last
MAX_TOKENS = 1024  # since the scores are kept for the backward pass


def attend(
    module: nn.Module, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Attend over [batch, heads, tokens, head_dim], with the signature that transformers calls."""
    _, heads, tokens, head_dim = query.shape
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    only_causal = is_causal and attention_mask is None
    shares_keys = heads > keys.shape[1]
    if tokens > MAX_TOKENS or options.get("position_bias") is not None or (shares_keys and not only_causal):
        return sdpa_attention_forward(module, query, keys, values, attention_mask, **options)
    query = query * (options.get("scaling") or head_dim**-0.5)
    if only_causal:
        return _causal_attention(query, keys, values), None
    return _masked_attention(query, keys, values, attention_mask), None


def _masked_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    scores = query @ keys.mT
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
    elif mask is not None:
        scores = scores.where(mask, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1).to(values.dtype) @ values).transpose(1, 2).contiguous()


def _causal_attention(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    batch, heads, tokens, head_dim = query.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    # The heads that share keys become the rows of one matrix: [batch x kv_heads, tokens x group, head_dim].
    query = query.to(values.dtype).unflatten(1, (kv_heads, group)).transpose(2, 3)
    query = query.reshape(-1, tokens * group, head_dim)
    keys = keys.to(values.dtype).flatten(0, 1)
    values = values.flatten(0, 1)
    side = min(CHUNK_TOKENS, tokens)
    future = query.new_full((side, side), -torch.inf).triu(1).repeat_interleave(group, 0)
    outputs = []
    for start, chunk in zip(range(0, tokens, CHUNK_TOKENS), query.split(CHUNK_TOKENS * group, 1), strict=True):
        stop = min(start + CHUNK_TOKENS, tokens)
        mask = pad(future[: chunk.shape[1], : stop - start], (start, 0))
        scores = torch.baddbmm(mask, chunk, keys[:, :stop].mT)
        outputs.append(scores.softmax(-1) @ values[:, :stop])
    output = torch.cat(outputs, 1).view(batch, kv_heads, tokens, -1)
    return output.transpose(1, 2).reshape(batch, tokens, heads, -1)


AttentionInterface.register(CHUNKED_ATTENTION, attend)
AttentionMaskInterface.register(CHUNKED_ATTENTION, sdpa_mask)
