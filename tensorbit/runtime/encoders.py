"""Labels, embeddings and scores for texts."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from tokenizers import Encoding

from tensorbit.data.encoder_inputs import Encoder, padded
from tensorbit.errors import TensorbitError, TooLong
from tensorbit.runtime.generic import GenericEngine

BATCH = 16  # texts


def as_texts(value: object) -> list[str]:
    """Check that a caller gave one string or several, and return them as a list."""
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, Sequence) and texts and all(isinstance(text, str) for text in texts)):
        raise TensorbitError("Give a string, or a list of strings that is not empty.")
    return list(texts)


def encode(encoder: Encoder, texts: Sequence[str | tuple[str, str]], truncate: bool) -> list[Encoding]:
    encodings = encoder.encode([_enough_of(encoder, text) for text in texts], encoder.longest if truncate else None)
    require_fit(encoder, [encoding.ids for encoding in encodings])
    return encodings


def _enough_of(encoder: Encoder, text: str | tuple[str, str]) -> str | tuple[str, str]:
    """Leave out what is sure to be refused or truncated."""
    start_of = partial(encoder.vocabulary.enough_of, tokens=encoder.longest)
    return start_of(text) if isinstance(text, str) else (start_of(text[0]), start_of(text[1]))


def require_fit(encoder: Encoder, rows: Sequence[Sequence[int]]) -> None:
    """Refuse rows of token ids that the model cannot take."""
    longest = max(len(row) for row in rows)
    if longest > encoder.longest:
        raise TooLong(
            f"A text has {longest} tokens or more, and the model takes {encoder.longest}. Shorten it or set `truncate`."
        )
    if not all(rows) or max(max(row) for row in rows) >= encoder.config["vocab_size"]:
        raise TensorbitError("A text has no tokens, or one that the model lacks.")


def predict(engine: GenericEngine, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
    """Run the model on each text's token ids and token types."""
    batches = (padded(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH))
    return np.concatenate([engine.predict(torch.from_numpy(batch)) for batch in batches])


def label_words(text: str, encoding: Encoding, labels: Iterator[str]) -> list[tuple[str, str]]:
    """Pair each word with the label of its first token. This consumes one of `labels` for each token."""
    word_labels: dict[int, str] = {}
    for word in encoding.word_ids:
        label = next(labels)
        if word is not None:
            word_labels.setdefault(word, label)
    pairs = []
    for word, label in word_labels.items():
        span = encoding.word_to_chars(word)
        assert span is not None
        start, stop = span
        pairs.append((text[start:stop], label))
    return pairs
