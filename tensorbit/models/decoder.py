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


class _PreallocatedLayer(DynamicLayer):
    """A layer's KV cache that grows in place. transformers copies its own for every token, which is slow."""

    def __init__(self, keys: Tensor, values: Tensor, capacity: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        rows, heads = keys.shape[:2]
        self.key_buffer = keys.new_empty(rows, heads, capacity, keys.shape[3], dtype=dtype)
        self.value_buffer = values.new_empty(rows, values.shape[1], capacity, values.shape[3], dtype=dtype)
        self.update(keys, values)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._write(self.get_seq_length(), keys, values)

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep these rows, which may not be more than it has."""
        self.key_buffer = self.key_buffer[: len(rows)]
        self.value_buffer = self.value_buffer[: len(rows)]
        self._write(0, self.keys[rows], self.values[rows])

    def _write(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        stop = start + keys.shape[2]
        self.key_buffer[:, :, start:stop] = keys
        self.value_buffer[:, :, start:stop] = values
        self.keys = self.key_buffer[:, :, :stop]
        self.values = self.value_buffer[:, :, :stop]
        return self.keys, self.values


class Decoder:
    """Feeds tokens to a network, and keeps whatever cache its architecture returns."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._parameters = inspect.signature(network.model.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self._parameters), "past_key_values")
        has_rope = bool(getattr(network.model.config, "rope_parameters", None))
        self._takes_positions = has_rope and "position_ids" in self._parameters
        self.cache: Any = None
        self.uncached: Tensor | None = None  # all tokens so far, for an architecture that keeps no cache

    def __call__(self, tokens: Tensor) -> Tensor:
        """Append [rows, tokens], and return each row's last logits."""
        return self.logits(tokens, 1)[:, 0]

    @torch.no_grad()
    def logits(self, tokens: Tensor, count: int) -> Tensor:
        """Append [rows, tokens], and return the logits of the last `count` tokens."""
        tokens = tokens.to(self.network.device)
        if self.uncached is not None:
            tokens = torch.cat([self.uncached, tokens], 1)
        options: dict[str, object] = {}
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = count
        if self.cache_name in self._parameters:
            options["use_cache"] = True
            options[self.cache_name] = self.cache
        if self.cache is not None and self._takes_positions:  # Bamba would start again from 0
            positions = self.cache.get_seq_length() + torch.arange(tokens.shape[1], device=tokens.device)
            options["position_ids"] = positions[None]
        output = self.network.model(tokens, **options)
        self.cache = getattr(output, self.cache_name, None)
        self.uncached = tokens if self.cache is None else None
        return output.logits[:, -count:]

    def select(self, rows: Sequence[int], capacity: int) -> None:
        """Go on with these rows, and take room for `capacity` tokens in each layer that would keep them all."""
        if self.uncached is not None:
            self.uncached = self.uncached[list(rows)]
            return
        self.network.replace_attention(FOLDED)
        folded = self.network.model.config._attn_implementation == FOLDED
        dtype = self.network.precision if folded else torch.float32
        self.cache.reorder_cache(torch.tensor(rows, device=self.network.device))
        for index, layer in enumerate(getattr(self.cache, "layers", ())):
            never_slides = type(layer) is DynamicSlidingWindowLayer and capacity < layer.sliding_window
            if (type(layer) is DynamicLayer or never_slides) and layer.is_initialized:
                self.cache.layers[index] = _PreallocatedLayer(layer.keys, layer.values, capacity, dtype)
