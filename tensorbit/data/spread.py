"""Choose evenly from a sequence."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], count: int, avoid: int = 0) -> list[T]:
    """Choose `count` items, evenly spaced. Those that a choice of `avoid` takes are left out, if others remain."""
    if 0 < avoid < len(items):
        taken = set(spread(range(len(items)), avoid))
        items = [item for index, item in enumerate(items) if index not in taken]
    count = min(count, len(items))
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def spread_stream(items: Callable[[], Iterable[T]], count: int, avoid: int = 0) -> list[T]:
    """Choose as `spread` does from a stream, which is read twice and never held."""
    total = sum(1 for _ in items())
    chosen = set(spread(range(total), count, avoid))
    return [item for index, item in enumerate(items()) if index in chosen]
