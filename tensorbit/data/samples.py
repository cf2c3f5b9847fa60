"""A model's samples, from a user's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorbit.data.documents import Corpus
from tensorbit.data.encoder_inputs import UNLABELLED, Encoder, document_samples
from tensorbit.data.images import load_images
from tensorbit.data.searches import Searches, find_searches
from tensorbit.data.spread import spread_stream
from tensorbit.data.windows import text_windows
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.progress import printable

TOKENS_SHOWN = 24


class Samples(NamedTuple):
    values: np.ndarray
    labels: Sequence[int] = ()  # for each row of the model's output
    reading: str = ""  # shows a user how a text was understood
    searches: Searches | None = None
    kinds: Sequence[str] = ()  # of each window of the default text


def read_samples(
    store: Store, files: Sequence[Path], kind: str, column: str, count: int, length: int, avoid: int, held_out: bool
) -> Samples:
    """Read images, or up to `count` samples of text. Those that a choice of `avoid` samples takes are left out.

    Pairs that are `held_out` for evaluation give searches too.
    """
    if kind == "images":
        return _image_samples(store, files)
    return _text_samples(store, Corpus(files, column), count, length, avoid, held_out)


def _image_samples(store: Store, files: Sequence[Path]) -> Samples:
    """An image's label is the name of its folder."""
    label_ids = {name: int(number) for number, name in store.json("config.json").get("id2label", {}).items()}
    labels = [label_ids.get(file.parent.name, UNLABELLED) for file in files]
    return Samples(np.ascontiguousarray(load_images(store, files).numpy()), labels)


def _text_samples(store: Store, corpus: Corpus, count: int, length: int, avoid: int, held_out: bool) -> Samples:
    config = store.json("config.json")
    vocabulary = Vocabulary(store)
    searches = None
    if tasks.task_of(config, store.files) in tasks.ENCODERS:
        encoder = Encoder(store)
        documents = spread_stream(corpus.documents, count, avoid)
        if not documents:
            raise TensorbitError(f"{corpus} holds no text.")
        rows, labels = document_samples(documents, encoder, length)
        if held_out:
            searches = find_searches(documents, encoder, length)
        padded_ids = rows[0, :, 0]
        first_ids = padded_ids[padded_ids != tasks.PADDING]
    else:
        rows = text_windows(corpus, vocabulary, count, length, avoid)
        labels = []
        first_ids = rows[0]
    text_config = config | (config.get("text_config") or {})
    if rows.max() >= text_config.get("vocab_size", np.inf):
        raise TensorbitError(
            f"{corpus} gives token {rows.max()}, which the model lacks. Use the model's own tokenizer."
        )
    start = vocabulary.tokenizer.decode(first_ids[:TOKENS_SHOWN].tolist(), skip_special_tokens=False)
    reading = f"starts {start!r}"
    if corpus.columns_read:
        reading = f"uses the columns {', '.join(corpus.columns_read)}, and {reading}"
    return Samples(rows, labels, printable(reading), searches)
