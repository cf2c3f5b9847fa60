"""Attention as plain products. On a CPU, torch's fused kernel takes twice as long, slopes included."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

STRIPS = "strips_sdpa"
STRIP = 128  # queries, which skip all the keys after their last
LONGEST = 1024  # tokens, since the scores are kept for the backward pass


def _whole(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    scores = query @ keys.mT
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1).to(values.dtype) @ values).transpose(1, 2).contiguous()


def attend(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    (rows, heads, tokens, width), group = query.shape, query.shape[1] // keys.shape[1]
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    plain, scale = causal and attention_mask is None, options.get("scaling") or width**-0.5
    if tokens > LONGEST or options.get("position_bias") is not None or (group > 1 and not plain):
        return sdpa_attention_forward(module, query, keys, values, attention_mask, **options)
    if not plain:
        return _whole(query * scale, keys, values, attention_mask), None
    # The heads that share keys become the rows of one matrix: [rows x key heads, tokens x group, width].
    query = (query * scale).to(values.dtype)
    query = query.unflatten(1, (-1, group)).transpose(2, 3).reshape(-1, tokens * group, width)
    keys, values = keys.to(values.dtype).flatten(0, 1), values.flatten(0, 1)
    future = query.new_full((min(STRIP, tokens),) * 2, -torch.inf).triu(1).repeat_interleave(group, 0)
    strips = []
    for start, strip in zip(range(0, tokens, STRIP), query.split(STRIP * group, 1), strict=True):
        stop = min(start + STRIP, tokens)
        barred = torch.nn.functional.pad(future[: strip.shape[1], : stop - start], (start, 0))
        strips.append(torch.baddbmm(barred, strip, keys[:, :stop].mT).softmax(-1) @ values[:, :stop])
    out = torch.cat(strips, 1).view(rows, heads // group, tokens, -1)
    return out.transpose(1, 2).reshape(rows, tokens, heads, -1), None


AttentionInterface.register(STRIPS, attend)
AttentionMaskInterface.register(STRIPS, sdpa_mask)
