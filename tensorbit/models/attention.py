"""Attention functions for transformers, in the forms that fast kernels accept."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tensorbit.dtypes import bits

NARROW, WIDE, FOLDED = "bf16_sdpa", "fp32_sdpa", "folded_sdpa"


def _fused(
    dtype: torch.dtype,
    module: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """Flash attention takes grouped heads, but only 16 bits and no mask. The next best needs equal heads.

    fp32 with grouped heads would leave a GPU only the kernel that writes out every score.
    """
    if options.get("position_bias") is not None:
        return sdpa_attention_forward(
            module, query, keys.to(query.dtype), values.to(query.dtype), attention_mask, **options
        )
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    mask, group, keys, values = attention_mask, query.shape[1] // keys.shape[1], keys.to(dtype), values.to(dtype)
    if mask is not None or dtype == torch.float32:
        keys, values, group = repeat_kv(keys, group), repeat_kv(values, group), 1
    if mask is not None and mask.is_floating_point():
        mask = mask.clamp(min=torch.finfo(dtype).min).to(dtype)
    form = {"is_causal": bool(causal) and mask is None and query.shape[2] > 1, "enable_gqa": group > 1}
    out = torch.nn.functional.scaled_dot_product_attention(
        query.to(dtype), keys, values, mask, scale=options.get("scaling"), **form
    )
    return out.transpose(1, 2).to(query.dtype).contiguous(), None


def _folded(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """For one token, the heads that share keys go as the rows of one query, so the cache is read only once."""
    rows, heads, tokens, width = query.shape
    if tokens > 1 or attention_mask is not None or options.get("position_bias") is not None:
        return _fused(
            query.dtype if query.is_cpu else keys.dtype, module, query, keys, values, attention_mask, **options
        )
    folded, scale = query.reshape(rows, keys.shape[1], -1, width), options.get("scaling") or width**-0.5
    packed = all(x.dtype == keys.dtype and x.stride()[2:] == (width, 1) for x in (keys, values))
    if query.is_cpu and packed and width % 32 == 0:
        from tensorbit.cpu.attention import attend

        out = (folded.float() * scale).contiguous()
        attend(out.numpy(), bits(keys).numpy(), bits(values).numpy())
    else:
        out = torch.nn.functional.scaled_dot_product_attention(folded.to(keys.dtype), keys, values, scale=scale)
    return out.reshape(rows, 1, heads, -1).to(query.dtype), None


for name, function in (
    (NARROW, partial(_fused, torch.bfloat16)),
    (WIDE, partial(_fused, torch.float32)),
    (FOLDED, _folded),
):
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, sdpa_mask)
