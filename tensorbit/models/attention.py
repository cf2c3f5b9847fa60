"""Attention functions for transformers, in the forms that fast kernels accept."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tensorbit.dtypes import bits

# The names under which transformers finds them.
NARROW = "bf16_sdpa"
WIDE = "fp32_sdpa"
FOLDED = "folded_sdpa"


def _fused(
    dtype: torch.dtype,
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend in `dtype`, with arguments that a fused kernel takes.

    Flash attention takes grouped heads, but only 16 bits and no mask. The next best needs equal heads.
    fp32 with grouped heads would leave a GPU only the kernel that writes out every score.
    """
    if options.get("position_bias") is not None:
        keys, values = keys.to(query.dtype), values.to(query.dtype)
        return sdpa_attention_forward(module, query, keys, values, attention_mask, **options)
    keys, values = keys.to(dtype), values.to(dtype)
    group = query.shape[1] // keys.shape[1]
    mask = attention_mask
    if mask is not None or dtype == torch.float32:
        keys, values = repeat_kv(keys, group), repeat_kv(values, group)
        group = 1
    if mask is not None and mask.is_floating_point():
        mask = mask.clamp(min=torch.finfo(dtype).min).to(dtype)
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    is_causal = bool(causal) and mask is None and query.shape[2] > 1
    output = torch.nn.functional.scaled_dot_product_attention(
        query.to(dtype), keys, values, mask, scale=options.get("scaling"), is_causal=is_causal, enable_gqa=group > 1
    )
    return output.transpose(1, 2).to(query.dtype).contiguous(), None


def _folded(
    module: nn.Module, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend from one token, with the heads that share keys as the rows of one query: the cache is read only once."""
    rows, heads, tokens, width = query.shape
    if tokens > 1 or attention_mask is not None or options.get("position_bias") is not None:
        dtype = query.dtype if query.is_cpu else keys.dtype
        return _fused(dtype, module, query, keys, values, attention_mask, **options)
    folded = query.reshape(rows, keys.shape[1], -1, width)  # [rows, key heads, group, width]
    scale = options.get("scaling") or width**-0.5
    contiguous = keys.stride()[2:] == values.stride()[2:] == (width, 1)
    if query.is_cpu and contiguous and keys.dtype == values.dtype and width % 32 == 0:
        from tensorbit.cpu.attention import attend

        output = (folded.float() * scale).contiguous()
        attend(output.numpy(), bits(keys).numpy(), bits(values).numpy())
    else:
        output = torch.nn.functional.scaled_dot_product_attention(folded.to(keys.dtype), keys, values, scale=scale)
    return output.reshape(rows, 1, heads, -1).to(query.dtype), None


FUNCTIONS = {NARROW: partial(_fused, torch.bfloat16), WIDE: partial(_fused, torch.float32), FOLDED: _folded}
for name, function in FUNCTIONS.items():
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, sdpa_mask)
