"""A model's samples, from a user's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorbit.data.documents import Corpus
from tensorbit.data.encoded import UNLABELLED, document_samples
from tensorbit.data.images import load_images
from tensorbit.data.windows import text_windows
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.progress import printable

SHOWN = 24  # tokens


class Samples(NamedTuple):
    values: np.ndarray
    labels: Sequence[int] = ()  # for each row of the model's output
    reading: str = ""  # shows a user how a text was understood


def read_samples(
    store: Store, files: Sequence[Path], kind: str, column: str, count: int, length: int, avoid: int
) -> Samples:
    config, corpus = store.json("config.json"), Corpus(files, column)
    if kind == "images":
        known = {name: int(number) for number, name in config.get("id2label", {}).items()}
        labels = [known.get(file.parent.name, UNLABELLED) for file in files]
        return Samples(np.ascontiguousarray(load_images(store, files).numpy()), labels)
    vocabulary = Vocabulary(store)
    if tasks.task_of(config, store.files) in tasks.ENCODERS:
        rows, labels = document_samples(corpus, store, count, length, avoid)
        first = rows[0, :, 0][rows[0, :, 0] != tasks.PADDING]
    else:
        rows, labels = text_windows(corpus, vocabulary, count, length, avoid), []
        first = rows[0]
    if rows.max() >= (config | (config.get("text_config") or {})).get("vocab_size", np.inf):
        raise TensorbitError(
            f"{corpus} gives token {rows.max()}, which the model lacks. Use the model's own tokenizer."
        )
    start = vocabulary.tokenizer.decode(first[:SHOWN].tolist(), skip_special_tokens=False)
    columns = f"uses the columns {', '.join(corpus.columns)}, and " if corpus.columns else ""
    return Samples(rows, labels, printable(f"{columns}starts {start!r}"))
