"""Labels, embeddings and scores for texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding

from tensorbit.data.encoded import Encoder, padded
from tensorbit.errors import TensorbitError, TooLong
from tensorbit.runtime.generic import GenericEngine

BATCH = 16  # texts


def strings(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, Sequence) and texts and all(isinstance(text, str) for text in texts)):
        raise TensorbitError("Give a string, or a list of strings that is not empty.")
    return list(texts)


def encode(encoder: Encoder, texts: Sequence[Any], truncate: bool) -> list[Encoding]:
    found = encoder.encode(texts, encoder.longest if truncate else None)
    require_fit(encoder, [encoding.ids for encoding in found])
    return found


def require_fit(encoder: Encoder, rows: Sequence[Sequence[int]]) -> None:
    if (longest := max(map(len, rows))) > encoder.longest:
        raise TooLong(f"A text has {longest} tokens, and the model takes {encoder.longest}. Shorten or truncate it.")
    if not all(rows) or max(map(max, rows)) >= encoder.config["vocab_size"]:
        raise TensorbitError("A text has no tokens, or one that the model lacks.")


def predict(engine: GenericEngine, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
    """From each text's ids and types."""
    batches = (padded(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH))
    return np.concatenate([engine.predict(torch.from_numpy(batch)) for batch in batches])


def words(text: str, encoding: Any, labels: Iterator[str]) -> list[tuple[str, str]]:
    """Each word, with the label of its first token. It takes one of `labels` for each token."""
    firsts: dict[int | None, str] = {}
    for word in encoding.word_ids:
        firsts.setdefault(word, next(labels))
    return [(text[slice(*encoding.word_to_chars(word))], label) for word, label in firsts.items() if word is not None]
