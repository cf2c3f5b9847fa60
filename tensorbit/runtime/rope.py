"""Rotary frequencies for the scalings that the compiled path knows."""

import math
from typing import Any

import numpy as np

from tensorbit.errors import TensorbitError

SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn")


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """One dictionary from either generation of config.json."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise TensorbitError(f"config.json gives the rope settings as {given!r}. Write an object, with a rope_type.")
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        **given,
    }


def frequencies(rope: dict[str, Any], width: int, context: int) -> tuple[np.ndarray, float]:
    """Radians per position for each pair of channels, and a gain for cos and sin.

    Dynamic scaling begins only beyond `context`, where generation stops.
    """
    base, kind = rope["rope_theta"], rope["rope_type"]
    plain = 1 / np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    trained = rope.get("original_max_position_embeddings", context)
    factor = rope.get("factor") or context / trained
    slowed: Any = 1.0 if kind == "linear" else 0.0  # each pair's share of the slowed frequency
    gain = 1.0
    if kind == "llama3":
        turns, low, high = trained * plain / (2 * math.pi), rope["low_freq_factor"], rope["high_freq_factor"]
        slowed = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":
        first, last = (
            width * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        slowed = np.clip((np.arange(width // 2) - first) / (last - first or 0.001), 0, 1)
        gain = rope.get("attention_factor") or _yarn_gain(rope, factor)
    return (plain * (1 - slowed) + plain / factor * slowed).astype(np.float32), gain


def _yarn_gain(rope: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
