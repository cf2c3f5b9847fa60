"""Cut windows of tokens that are spread evenly over a text."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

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
    if total <= WHOLE:
        tokens = vocabulary.encode("".join(pieces()), special=False)
        rows = spread([tokens[at : at + width] for at in range(0, len(tokens) - width + 1, width)], count, avoid)
    else:
        slots = max(total // (width * CHARACTERS_PER_TOKEN), count + avoid)
        span = total // slots
        starts = [slot * span for slot in spread(range(slots), count, avoid)]
        # An excerpt may begin inside a word, so its first token is dropped.
        tokens = [t for text in _excerpts(pieces, starts, span) for t in vocabulary.encode(text, False)[1 : width + 1]]
        rows = [tokens[at : at + width] for at in range(0, len(tokens) - width + 1, width)]
    if not rows:
        raise TensorbitError(
            f"{path} has {len(tokens)} tokens, less than one window of {length}. "
            "Give more text, or lower sequence_length."
        )
    return np.array([start + row for row in rows], np.int64)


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
