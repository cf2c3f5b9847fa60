"""The memory of one sequence's KV cache on the compiled path. cpu/kv_cache.py gives its layout."""

import mmap

import numpy as np

from tensorbit.cpu.kv_cache import PAIR, cache_numbers
from tensorbit.cpu.program import address
from tensorbit.cpu.simd import LANES
from tensorbit.formats.llama import Shape
from tensorbit.pattern import ceil_div


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def cache_bytes(shape: Shape, itemsize: int, capacity: int) -> int:
    return itemsize * shape.blocks * shape.kv_heads * cache_numbers(shape.width, round_up(capacity, PAIR))


class CompiledCache:
    """A KV cache in a mapping of its own, which takes memory only as it fills and gives all of it back."""

    def __init__(self, shape: Shape, itemsize: int, capacity: int) -> None:
        self.tokens: list[int] = []
        self.capacity = round_up(capacity, PAIR)
        self.size = cache_bytes(shape, itemsize, capacity)
        memory = np.frombuffer(mmap.mmap(-1, self.size, mmap.MAP_PRIVATE), np.uint8)
        self.address = address(memory)
        heads = memory.reshape(shape.blocks * shape.kv_heads, -1)
        key_bytes = itemsize * shape.width * self.capacity
        self._keys = heads[:, :key_bytes]
        self._values = heads[:, key_bytes:]

    def reusable_prefix(self, count: int) -> int:
        return count

    def copy_prefix(self, donor: "CompiledCache", count: int) -> None:
        """Take the keys and values of the first `count` tokens of `donor`."""
        for target, source in ((self._keys, donor._keys), (self._values, donor._values)):
            used_bytes = round_up(count, LANES) * target.shape[1] // self.capacity
            target[:, :used_bytes] = source[:, :used_bytes]
        self.tokens = donor.tokens[:count]
