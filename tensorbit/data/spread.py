"""Choose evenly from a sequence."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], count: int, avoid: int = 0) -> list[T]:
    """`count` items, evenly spaced. Those that a choice of `avoid` takes are left out, if others remain."""
    if 0 < avoid < len(items):
        taken = set(spread(range(len(items)), avoid))
        items = [item for index, item in enumerate(items) if index not in taken]
    count = min(count, len(items))
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def spread_stream(items: Callable[[], Iterable[T]], count: int, avoid: int = 0) -> list[T]:
    """Likewise, of items that are read twice and never held."""
    chosen = set(spread(range(sum(1 for _ in items())), count, avoid))
    return [item for index, item in enumerate(items()) if index in chosen]
