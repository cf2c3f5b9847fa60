"""The memory of one sequence's KV cache on the compiled path. cpu/kv_cache.py gives its layout."""

import mmap

import numpy as np

from tensorbit.cpu.kv_cache import PAIR, cache_numbers
from tensorbit.cpu.program import address
from tensorbit.cpu.simd import LANES
from tensorbit.formats.llama import Shape
from tensorbit.pattern import ceil_div


def cache_bytes(shape: Shape, number: int, capacity: int) -> int:
    """`number` is the size of one."""
    return number * shape.blocks * shape.kv_heads * cache_numbers(shape.width, ceil_div(capacity, PAIR) * PAIR)


class KeysAndValues:
    """A mapping of its own takes memory only as it fills, and gives all of it back."""

    def __init__(self, shape: Shape, number: int, capacity: int) -> None:
        self.tokens: list[int] = []
        self.capacity, self.size = ceil_div(capacity, PAIR) * PAIR, cache_bytes(shape, number, capacity)
        room = np.frombuffer(mmap.mmap(-1, self.size, mmap.MAP_PRIVATE), np.uint8)
        heads = room.reshape(shape.blocks * shape.kv_heads, -1)
        self.address = address(room)
        self._halves = np.split(heads, [number * shape.width * self.capacity], 1)  # keys, then values

    def lends(self, count: int) -> int:
        return count

    def copy(self, donor: "KeysAndValues", count: int) -> None:
        for ours, theirs in zip(self._halves, donor._halves, strict=True):
            used = ceil_div(count, LANES) * LANES * ours.shape[1] // self.capacity
            ours[:, :used] = theirs[:, :used]
        self.tokens = donor.tokens[:count]
