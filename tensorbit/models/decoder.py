"""A model's forward pass with a KV cache, for a batch whose rows come and go."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tensorbit.models.attention import FOLDED
from tensorbit.models.network import Network

CACHE_NAMES = "cache", "past_key_values", "cache_params"


class _Reserved(DynamicLayer):
    """Grows in place. transformers copies its own for every token: a third of sampling's time."""

    def __init__(self, keys: Tensor, values: Tensor, capacity: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.room = [x.new_empty(*x.shape[:2], capacity, x.shape[3], dtype=dtype) for x in (keys, values)]
        self.update(keys, values)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        self.room[0][:, :, start:stop], self.room[1][:, :, start:stop] = keys, values
        self.keys, self.values = (room[:, :, :stop] for room in self.room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        """Only for as many rows as there are, or fewer."""
        self.room = [room[: len(rows)] for room in self.room]
        keys, values, self.keys = self.keys[rows], self.values[rows], self.keys[:, :, :0]
        self.update(keys, values)


class Decoder:
    def __init__(self, network: Network) -> None:
        self.network, self.accepted = network, inspect.signature(network.model.forward).parameters
        self.cache_name = next((key for key in CACHE_NAMES if key in self.accepted), "past_key_values")
        self.rotary = "position_ids" in self.accepted and bool(getattr(network.model.config, "rope_parameters", None))
        self.cache: Any = None
        self.uncached: Tensor | None = None  # all tokens so far, for an architecture that keeps no cache

    def __call__(self, tokens: Tensor) -> Tensor:
        """Append [rows, tokens], and return each row's last logits."""
        return self.logits(tokens, 1)[:, 0]

    @torch.no_grad()
    def logits(self, tokens: Tensor, count: int) -> Tensor:
        """Likewise, those of the last `count` tokens."""
        options = {"logits_to_keep": count} if "logits_to_keep" in self.accepted else {}
        tokens = tokens.to(self.network.device)
        tokens = tokens if self.uncached is None else torch.cat([self.uncached, tokens], 1)
        cached = {"use_cache": True, self.cache_name: self.cache} if self.cache_name in self.accepted else {}
        if self.cache is not None and self.rotary:  # Bamba would start again from 0
            places = self.cache.get_seq_length() + torch.arange(tokens.shape[1], device=tokens.device)
            cached["position_ids"] = places[None]
        output = self.network.model(tokens, **options, **cached)
        self.cache = getattr(output, self.cache_name, None)
        self.uncached = tokens if self.cache is None else None
        return output.logits[:, -count:]

    def select(self, rows: Sequence[int], capacity: int) -> None:
        """Go on with these rows, and take room for `capacity` tokens in each layer that would keep them all."""
        if self.uncached is not None:
            self.uncached = self.uncached[list(rows)]
            return
        cache, model = self.cache, self.network.model
        self.network.replace_attention(FOLDED)
        dtype = self.network.precision if model.config._attn_implementation == FOLDED else torch.float32
        cache.reorder_cache(torch.tensor(rows, device=self.network.device))
        for index, layer in enumerate(getattr(cache, "layers", ())):
            never_slides = type(layer) is DynamicSlidingWindowLayer and capacity < layer.sliding_window
            if (type(layer) is DynamicLayer or never_slides) and layer.is_initialized:
                cache.layers[index] = _Reserved(layer.keys, layer.values, capacity, dtype)
