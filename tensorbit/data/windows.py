"""Cut windows of tokens that are spread evenly over a text."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.data.documents import read_text
from tensorbit.data.spread import spread
from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary

WHOLE = 2_000_000  # characters; a longer text is tokenized only where the windows fall
CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has


def text_windows(
    path: Path, column: str, vocabulary: Vocabulary, count: int, length: int, avoid: int = 0
) -> np.ndarray:
    """Up to `count` windows of `length` tokens. Each opens with the start token, if the tokenizer adds one."""
    pieces = partial(read_text, path, column, partial(vocabulary.chat, reply=False))
    start = [token for token in vocabulary.encode("")[:1] if token == vocabulary.start]
    width, total = length - len(start), sum(map(len, pieces()))
    rows: Sequence[Any]
    if total <= WHOLE:
        tokens = vocabulary.encode("".join(pieces()), special=False)
        rows = spread([tokens[at : at + width] for at in range(0, len(tokens) - width + 1, width)], count, avoid)
    else:
        excerpts = _Excerpts(pieces, vocabulary, width, max(1, total // (width * CHARACTERS_PER_TOKEN)), total)
        chosen = excerpts.choose(count, excerpts.choose(avoid, ()).keys() if avoid else ())
        rows = list((chosen or excerpts.choose(count, ())).values())
    if not rows:
        raise TensorbitError(
            f"{path} has less than one window of {length} tokens. Give more text, or lower sequence_length."
        )
    return np.array([[*start, *row] for row in rows], np.int64)


@dataclass
class _Excerpts:
    """A long text, in slots that each hold a few windows. A window is known by its slot and its place there."""

    pieces: Callable[[], Iterator[str]]
    vocabulary: Vocabulary
    width: int
    slots: int
    total: int  # characters

    def choose(self, count: int, taken: Collection[tuple[int, int]]) -> dict[tuple[int, int], np.ndarray]:
        """One from each of some unused slots if there are enough, and otherwise from all that is left."""
        used = {slot for slot, _ in taken}
        free = [slot for slot in range(self.slots) if slot not in used] if used else range(self.slots)
        if count <= len(free):
            return {key: window for key, window in self._cut(spread(free, count)) if key[1] == 0}
        return dict(spread([(key, window) for key, window in self._cut(range(self.slots)) if key not in taken], count))

    def _cut(self, slots: Sequence[int]) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        span = self.total // self.slots
        for slot, text in zip(slots, _excerpts(self.pieces, [slot * span for slot in slots], span), strict=True):
            tokens = np.array(self.vocabulary.encode(text, special=False)[1:])  # the first may be part of a word
            for place in range(len(tokens) // self.width):
                yield (slot, place), tokens[place * self.width :][: self.width]


def _excerpts(pieces: Callable[[], Iterator[str]], starts: list[int], span: int) -> Iterator[str]:
    at, index, parts = 0, 0, []
    for piece in pieces():
        while index < len(starts) and starts[index] < at + len(piece):
            parts.append(piece[max(0, starts[index] - at) : starts[index] + span - at])
            if starts[index] + span > at + len(piece):
                break
            yield "".join(parts)
            index, parts = index + 1, []
        at += len(piece)
