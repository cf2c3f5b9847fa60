"""The memory of one sequence's KV cache on the compiled path. cpu/kv_cache.py gives its layout."""

import mmap
from collections.abc import Sequence

import numpy as np

from tensorbit.cpu.kv_cache import cache_numbers
from tensorbit.cpu.program import address
from tensorbit.cpu.simd import LANES
from tensorbit.cpu.weighted_sums import PAIR
from tensorbit.formats.llama import Shape
from tensorbit.pattern import ceil_div


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def cache_bytes(shape: Shape, itemsizes: Sequence[int], capacity: int) -> int:
    """`itemsizes` gives the bytes of a number in each block."""
    return sum(itemsizes) * shape.kv_heads * cache_numbers(shape.width, round_up(capacity, PAIR))


def block_slot(itemsizes: Sequence[int], block: int) -> int:
    """Return where a block starts, in blocks of its own size. Those in fp32 come first, so this is a whole number."""
    itemsize = itemsizes[block]
    wider = sum(other for other in itemsizes if other > itemsize)
    return wider // itemsize + itemsizes[:block].count(itemsize)


class CompiledCache:
    """A KV cache in a mapping of its own, which takes memory only as it fills and gives all of it back."""

    def __init__(self, shape: Shape, itemsizes: Sequence[int], capacity: int) -> None:
        self.tokens: list[int] = []
        self.is_long = False  # whether its keys have LongRoPE's second set of frequencies
        self.capacity = round_up(capacity, PAIR)
        self.size = cache_bytes(shape, itemsizes, capacity)
        memory = np.frombuffer(mmap.mmap(-1, self.size, mmap.MAP_PRIVATE), np.uint8)
        self.address = address(memory)
        self._parts: list[np.ndarray] = []  # the keys and the values of each size, as [heads, bytes]
        start = 0
        for itemsize in sorted(set(itemsizes), reverse=True):
            blocks = itemsizes.count(itemsize)
            stop = start + cache_bytes(shape, [itemsize] * blocks, capacity)
            heads = memory[start:stop].reshape(blocks * shape.kv_heads, -1)
            key_bytes = itemsize * shape.width * self.capacity
            self._parts += [heads[:, :key_bytes], heads[:, key_bytes:]]
            start = stop

    def reusable_prefix(self, count: int) -> int:
        return count

    def copy_prefix(self, donor: "CompiledCache", count: int) -> None:
        """Take the keys and values of the first `count` tokens of `donor`."""
        for target, source in zip(self._parts, donor._parts, strict=True):
            used_bytes = round_up(count, LANES) * target.shape[1] // self.capacity
            target[:, :used_bytes] = source[:, :used_bytes]
        self.tokens = donor.tokens[:count]
        self.is_long = donor.is_long
