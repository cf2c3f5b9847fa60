"""Rotary frequencies for the scalings that the compiled path knows."""

import math
from typing import Any

import numpy as np

from tensorbit.errors import TensorbitError

SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Gather the RoPE settings, which older and newer config.json files keep in different places."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(scaling, dict):
        raise TensorbitError(f"config.json gives the rope settings as {scaling!r}. Write an object, with a rope_type.")
    settings = {
        "rope_type": scaling.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        **scaling,
    }
    if original_context := config.get("original_max_position_embeddings"):  # at the top, it wins
        settings["original_max_position_embeddings"] = original_context
    return settings


def context_of(rope: dict[str, Any], positions: int) -> int:
    """YaRN stretches the context, even where max_position_embeddings was left as it was, as Qwen's cards advise."""
    if rope.get("rope_type") != "yarn":
        return positions
    return max(positions, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)))


def frequencies(rope: dict[str, Any], width: int, context: int, is_long: bool = False) -> tuple[np.ndarray, float]:
    """Return the radians per position of each pair of channels, and a gain for cos and sin.

    Each is a blend of the unscaled frequency and one that is `factor` times slower.
    Dynamic scaling begins only beyond `context`, where generation stops.
    LongRoPE has a factor for each pair, and other factors once a text `is_long`: past its original context.
    """
    base = rope["rope_theta"]
    unscaled = 1 / np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    original_context = rope.get("original_max_position_embeddings", context)
    factor = rope.get("factor") or context / original_context

    if rope["rope_type"] == "longrope":
        usual_gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_context))
        factors = np.array(rope["long_factor" if is_long else "short_factor"], np.float32)
        return unscaled / factors, rope.get("attention_factor") or usual_gain

    def pair_that_makes(turns: float) -> float:
        return width * math.log(original_context / (2 * math.pi * turns)) / (2 * math.log(base))

    slow_share: float | np.ndarray = 0.0
    gain = 1.0
    if rope["rope_type"] == "linear":
        slow_share = 1.0
    elif rope["rope_type"] == "llama3":
        turns = original_context * unscaled / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        slow_share = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
    elif rope["rope_type"] == "yarn":
        first = pair_that_makes(rope.get("beta_fast") or 32)
        last = pair_that_makes(rope.get("beta_slow") or 1)
        if rope.get("truncate", True):
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, width - 1)
        slow_share = np.clip((np.arange(width // 2) - first) / (last - first or 0.001), 0, 1)
        gain = rope.get("attention_factor") or _yarn_gain(factor, rope.get("mscale"), rope.get("mscale_all_dim"))
    blended = unscaled * (1 - slow_share) + unscaled / factor * slow_share
    return blended.astype(np.float32), gain


def _yarn_gain(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if mscale and mscale_all_dim:
        return (1 + growth * mscale) / (1 + growth * mscale_all_dim)
    return 1 + growth
