"""A KV cache that grows in place. transformers copies its own for every token: a third of sampling's time."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


class _Reserved(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, capacity: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.room = [x.new_empty(*x.shape[:2], capacity, x.shape[3]) for x in (keys, values)]
        self.update(keys, values)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        self.room[0][:, :, start:stop], self.room[1][:, :, start:stop] = keys, values
        self.keys, self.values = (room[:, :, :stop] for room in self.room)
        return self.keys, self.values


def reserve(cache: Any, capacity: int) -> None:
    """Make room for `capacity` tokens in each layer of a started cache that would keep them all."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        never_slides = type(layer) is DynamicSlidingWindowLayer and capacity < layer.sliding_window
        if (type(layer) is DynamicLayer or never_slides) and layer.is_initialized:
            cache.layers[index] = _Reserved(layer.keys, layer.values, capacity)
