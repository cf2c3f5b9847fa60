"""Cut windows of tokens that are spread evenly over a text."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, islice
from typing import Any

import numpy as np

from tensorbit.data.documents import Corpus
from tensorbit.data.shapes import Document
from tensorbit.data.spread import spread, spread_stream
from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary

WHOLE = 2_000_000  # characters; a longer text is tokenized only where the windows fall
CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has


def text_windows(corpus: Corpus, vocabulary: Vocabulary, count: int, length: int, avoid: int = 0) -> np.ndarray:
    """Up to `count` windows of `length` tokens. Each opens with the start token, if the tokenizer adds one."""
    pieces = partial(corpus.text, vocabulary)
    start = [token for token in vocabulary.encode("")[:1] if token == vocabulary.start]
    width = length - len(start)
    rows: Sequence[Any]
    if next(corpus.documents(), Document()).tokens:
        rows = spread_stream(lambda: _cut(_given_tokens(corpus), width, start), count, avoid)
    elif (total := sum(map(len, pieces()))) <= WHOLE:
        rows = spread(list(_cut(vocabulary.encode("".join(pieces()), special=False), width, start)), count, avoid)
    else:
        slots = max(1, total // (width * CHARACTERS_PER_TOKEN))
        excerpts = _Excerpts(pieces, vocabulary, start, width, slots, total)
        chosen = excerpts.choose(count, excerpts.choose(avoid, ()).keys() if avoid else ())
        rows = list((chosen or excerpts.choose(count, ())).values())
    if not rows:
        raise TensorbitError(
            f"{corpus} has less than one window of {length} tokens. Give more text, or lower sequence_length."
        )
    return np.array([[*start, *row] for row in rows], np.int64)


def _given_tokens(corpus: Corpus) -> Iterator[int]:
    for document in corpus.documents():
        if not document.tokens or not 0 <= min(document.tokens) <= max(document.tokens) < 1 << 31:
            raise TensorbitError(f"{corpus} holds token ids, and a record that is no list of such ids. Mend that one.")
        yield from document.tokens


def _cut(tokens: Iterable[int], width: int, start: list[int]) -> Iterator[np.ndarray]:
    """A template writes the start token too, and no window may open with two."""
    left = iter(tokens)
    while len(row := list(islice(dropwhile(start.__contains__, left), width))) == width:
        yield np.array(row)


@dataclass
class _Excerpts:
    """A long text, in slots that each hold a few windows. A window is known by its slot and its place there."""

    pieces: Callable[[], Iterator[str]]
    vocabulary: Vocabulary
    start: list[int]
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
            tokens = self.vocabulary.encode(text, special=False)[1:]  # the first may be part of a word
            for place, window in enumerate(_cut(tokens, self.width, self.start)):
                yield (slot, place), window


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
