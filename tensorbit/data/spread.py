"""Choose evenly from a sequence."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], count: int, avoid: int = 0) -> list[T]:
    """`count` items, evenly spaced. Those that a choice of `avoid` takes are left out, if others remain."""
    if 0 < avoid < len(items):
        taken = set(spread(range(len(items)), avoid))
        items = [item for index, item in enumerate(items) if index not in taken]
    count = min(count, len(items))
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]
