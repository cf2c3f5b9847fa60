"""Whole documents as an encoder takes them: padded, with token types, and with labels where there are any."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from tensorbit.data.documents import Corpus
from tensorbit.data.shapes import Document
from tensorbit.data.spread import spread_stream
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.vocabulary import Vocabulary

UNLABELLED = -1


class Encoder:
    def __init__(self, store: Store) -> None:
        self.vocabulary, self.config = Vocabulary(store), store.json("config.json")
        self.task, own = tasks.task_of(self.config, store.files), store.json("sentence_bert_config.json")
        self.lower = bool(own.get("do_lower_case"))
        positions = self.config.get("max_position_embeddings") or 1 << 20
        # Models such as RoBERTa count positions from after their padding token, and have that many more.
        offset = (self.config.get("pad_token_id") or 0) + 1
        positions -= offset if positions % 2 ** offset.bit_length() == offset else 0
        stated = own.get("max_seq_length") or self.vocabulary.settings.get("model_max_length") or positions
        self.longest, self._cutting = int(min(positions, stated)), dict[int, Tokenizer]()

    def encode(self, texts: Sequence[Any], length: int | None = None, split: bool = False) -> list[Encoding]:
        """Each is a string or a pair, or with `split` a list of words. They are cut short at `length`."""
        tokenizer = self._truncating(min(length, self.longest)) if length else self.vocabulary.tokenizer
        if self.lower:
            texts = [text.lower() if isinstance(text, str) else type(text)(map(str.lower, text)) for text in texts]
        try:
            return tokenizer.encode_batch(texts, is_pretokenized=split)
        except TypeError as error:
            raise TensorbitError("The text is not valid Unicode. Give it as UTF-8.") from error

    def _truncating(self, length: int) -> Tokenizer:
        """A copy, since threads share the tokenizer."""
        if length not in self._cutting:
            tokenizer = Tokenizer.from_str(self.vocabulary.tokenizer.to_str())
            tokenizer.enable_truncation(length)
            self._cutting[length] = tokenizer
        return self._cutting[length]

    @cached_property
    def _labels(self) -> dict[str, int]:
        names = self.config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
        return {str(key).lower(): int(number) for number, name in names.items() for key in (number, name)}

    def label(self, given: Any) -> int:
        """By its name, or by its number in the model's config."""
        return self._labels.get(str(given).strip().lower().removesuffix(".0"), UNLABELLED)


def padded(rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
    """From each one's ids and types."""
    samples = np.full((len(rows), max(len(ids) for ids, _ in rows), 2), tasks.PADDING, np.int32)
    for sample, row in zip(samples, rows, strict=True):
        sample[: len(row[0])] = np.transpose(row)
    return samples


def document_samples(corpus: Corpus, store: Store, count: int, length: int, avoid: int) -> tuple[np.ndarray, list[int]]:
    """The samples, longest first, and a label for each row of the model's output."""
    encoder, chosen = Encoder(store), spread_stream(corpus.documents, count, avoid)
    if not chosen:
        raise TensorbitError(f"{corpus} holds no text.")
    if chosen[0].tokens:
        ids = [document.tokens[: min(length, encoder.longest)] for document in chosen if document.tokens]
        return padded([(row, [0] * len(row)) for row in sorted(ids, key=len, reverse=True)]), []
    if encoder.task == tasks.TOKENS and all(document.words for document in chosen):
        found = encoder.encode([document.words for document in chosen], length, split=True)
        labels = list(map(_word_labels, chosen, found))
    else:
        found = encoder.encode([_texts(chosen, index, encoder.task) for index in range(len(chosen))], length)
        labels = [[document.label] * (encoder.task == tasks.SEQUENCES) for document in chosen]
    order = sorted(range(len(found)), key=lambda index: -len(found[index]))
    samples = padded([(found[index].ids, found[index].type_ids) for index in order])
    return samples, [encoder.label(given) for index in order for given in labels[index]]


def _texts(documents: list[Document], index: int, task: str) -> Any:
    """A reranker needs pairs. A lone text gets some of its own words as a query, or some of its neighbour's."""

    def plain(document: Document) -> tuple[str, ...]:
        return document.texts or ("\n".join(turn["content"] for turn in document.messages),)

    texts = plain(documents[index])
    if len(texts) == 2:
        return texts if task in (tasks.SEQUENCES, tasks.SCORES) else texts[index % 2]
    if task != tasks.SCORES:
        return texts[0]
    words = plain(documents[index - index % 2])[0].split()
    return " ".join(words[len(words) // 4 :][:6]), texts[0]


def _word_labels(document: Document, encoding: Encoding) -> list[Any]:
    """A word's label goes with its first token."""
    given: dict[int | None, Any] = dict(enumerate(document.label)) if isinstance(document.label, list) else {}
    return [given.pop(word, None) for word in encoding.word_ids]
