"""Cut windows of tokens that are spread evenly over a text."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import NamedTuple

import numpy as np

from tensorbit.data.documents import Corpus
from tensorbit.data.spread import spread, spread_stream
from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary

MAX_WHOLE_TEXT = 2_000_000  # characters; a longer text is tokenized only where the windows fall
CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has


def text_windows(corpus: Corpus, vocabulary: Vocabulary, count: int, length: int, avoid: int = 0) -> np.ndarray:
    """Cut up to `count` windows of `length` tokens. Each opens with the start token, if the tokenizer adds one.

    The windows that a choice of `avoid` takes are left out, if others remain.
    """
    prefix = _opening(vocabulary)
    width = length - len(prefix)
    if _holds_token_ids(corpus):
        rows = spread_stream(lambda: _cut(_token_ids(corpus), width, prefix), count, avoid)
    else:
        characters = sum(len(piece) for piece in corpus.text(vocabulary))
        if characters <= MAX_WHOLE_TEXT:
            tokens = vocabulary.encode("".join(corpus.text(vocabulary)), special=False)
            rows = spread(list(_cut(tokens, width, prefix)), count, avoid)
        else:
            rows = _LongText(corpus, vocabulary, prefix, width, characters).windows(count, avoid)
    if not rows:
        raise TensorbitError(
            f"{corpus} has less than one window of {length} tokens. Give more text, or lower sequence_length."
        )
    return np.array([[*prefix, *row] for row in rows], np.int64)


def whole_windows(text: str, vocabulary: Vocabulary, length: int) -> list[np.ndarray]:
    """Cut all of a short text into such windows."""
    prefix = _opening(vocabulary)
    rows = _cut(vocabulary.encode(text, special=False), length - len(prefix), prefix)
    return [np.array([*prefix, *row], np.int64) for row in rows]


def _opening(vocabulary: Vocabulary) -> list[int]:
    added = vocabulary.encode("")
    return [vocabulary.start] if added and added[0] == vocabulary.start else []


def _holds_token_ids(corpus: Corpus) -> bool:
    first = next(corpus.documents(), None)
    return first is not None and bool(first.tokens)


def _token_ids(corpus: Corpus) -> Iterator[int]:
    for document in corpus.documents():
        if not document.tokens or not 0 <= min(document.tokens) <= max(document.tokens) < 1 << 31:
            raise TensorbitError(f"{corpus} holds token ids, and a record that is no list of such ids. Mend that one.")
        yield from document.tokens


def _cut(tokens: Iterable[int], width: int, prefix: list[int]) -> Iterator[np.ndarray]:
    """Yield whole windows of `width` tokens, each of which is to follow `prefix`."""
    remaining = iter(tokens)
    while True:
        # A template writes the start token too, and no window may open with two.
        row = list(islice(dropwhile(lambda token: token in prefix, remaining), width))
        if len(row) < width:
            return
        yield np.array(row)


class _Position(NamedTuple):
    """Where a window lies in a long text."""

    slot: int
    rank: int  # among the windows of its slot


@dataclass
class _LongText:
    """A text that is too long to tokenize whole. It is divided into equal slots, which each hold a few windows."""

    corpus: Corpus
    vocabulary: Vocabulary
    prefix: list[int]
    width: int
    characters: int

    @property
    def slots(self) -> int:
        return max(1, self.characters // (self.width * CHARACTERS_PER_TOKEN))

    def windows(self, count: int, avoid: int) -> list[np.ndarray]:
        avoided = self._choose(avoid, taken=()) if avoid else {}
        chosen = self._choose(count, taken=avoided) or self._choose(count, taken=())
        return list(chosen.values())

    def _choose(self, count: int, taken: Collection[_Position]) -> dict[_Position, np.ndarray]:
        """Take the first window of some unused slots if there are enough, and otherwise any windows that are left."""
        free_slots: Sequence[int] = range(self.slots)
        if used_slots := {position.slot for position in taken}:
            free_slots = [slot for slot in free_slots if slot not in used_slots]
        if count <= len(free_slots):
            windows = self._windows_in(spread(free_slots, count))
            return {position: window for position, window in windows if position.rank == 0}
        left = [(position, window) for position, window in self._windows_in(range(self.slots)) if position not in taken]
        return dict(spread(left, count))

    def _windows_in(self, slots: Sequence[int]) -> Iterator[tuple[_Position, np.ndarray]]:
        slot_size = self.characters // self.slots
        excerpts = _excerpts(self.corpus.text(self.vocabulary), [slot * slot_size for slot in slots], slot_size)
        for slot, text in zip(slots, excerpts, strict=True):
            tokens = self.vocabulary.encode(text, special=False)[1:]  # the first may be part of a word
            for rank, window in enumerate(_cut(tokens, self.width, self.prefix)):
                yield _Position(slot, rank), window


def _excerpts(pieces: Iterable[str], starts: list[int], size: int) -> Iterator[str]:
    """Yield the `size` characters at each of `starts`, which ascend, from a text that comes in pieces."""
    pending = deque(starts)
    parts = []  # of the excerpt at pending[0]
    piece_start = 0
    for piece in pieces:
        piece_end = piece_start + len(piece)
        while pending and pending[0] < piece_end:
            start = pending[0] - piece_start  # negative if the excerpt began in an earlier piece
            parts.append(piece[max(0, start) : start + size])
            if start + size > len(piece):
                break
            yield "".join(parts)
            parts = []
            pending.popleft()
        piece_start = piece_end
