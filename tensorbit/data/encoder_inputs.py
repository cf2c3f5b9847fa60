"""Whole documents as an encoder takes them: padded, with token types, and with labels where there are any."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from tokenizers import Encoding, Tokenizer

from tensorbit.data.shapes import Document
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.vocabulary import Vocabulary

UNLABELLED = -1
QUERY_WORDS = 6  # of a query that is made up for a reranker

EncoderInput = str | Sequence[str]  # a text, a pair of texts, or the words of a text


class Encoder:
    """Tokenizes text, and reads labels, for a model that classifies, embeds or reranks."""

    def __init__(self, store: Store) -> None:
        self.vocabulary = Vocabulary(store)
        self.config = store.json("config.json")
        self.task = tasks.task_of(self.config, store.files)
        sentence_config = store.json("sentence_bert_config.json")
        self.lower = bool(sentence_config.get("do_lower_case"))
        self.prompt = tasks.default_prompt(store.json(tasks.SENTENCE_SETTINGS))
        positions = self._usable_positions()
        stated = sentence_config.get("max_seq_length") or self.vocabulary.settings.get("model_max_length")
        self.longest = int(min(positions, stated or positions))  # tokens
        self._tokenizer_by_length: dict[int, Tokenizer] = {}

    def _usable_positions(self) -> int:
        """Models such as RoBERTa count from after their padding token, and have that many more, as 514 for 512."""
        positions = self.config.get("max_position_embeddings") or 1 << 20
        offset = (self.config.get("pad_token_id") or 0) + 1
        has_offset = positions % 2 ** offset.bit_length() == offset
        return positions - offset if has_offset else positions

    def encode(self, texts: Sequence[EncoderInput], length: int | None = None, split: bool = False) -> list[Encoding]:
        """Tokenize texts or pairs, or with `split` lists of words. They are cut short at `length`."""
        tokenizer = self._truncating(min(length, self.longest)) if length else self.vocabulary.tokenizer
        if self.prompt and not split:
            texts = [_after_prompt(self.prompt, text) for text in texts]
        if self.lower:
            texts = [_lower_case(text) for text in texts]
        try:
            return tokenizer.encode_batch(texts, is_pretokenized=split)
        except TypeError as error:
            raise TensorbitError("The text is not valid Unicode. Give it as UTF-8.") from error

    def _truncating(self, length: int) -> Tokenizer:
        """Give a tokenizer that truncates. It is a copy, since threads share the vocabulary's."""
        if length not in self._tokenizer_by_length:
            tokenizer = Tokenizer.from_str(self.vocabulary.tokenizer.to_str())
            tokenizer.enable_truncation(length)
            self._tokenizer_by_length[length] = tokenizer
        return self._tokenizer_by_length[length]

    @cached_property
    def _label_ids(self) -> dict[str, int]:
        names = self.config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
        return {str(key).lower(): int(number) for number, name in names.items() for key in (number, name)}

    def label_id(self, label: object) -> int:
        """Look a label up by its name, or by its number in the model's config."""
        return self._label_ids.get(str(label).strip().lower().removesuffix(".0"), UNLABELLED)


def _after_prompt(prompt: str, text: EncoderInput) -> EncoderInput:
    if isinstance(text, str):
        return prompt + text
    return prompt + text[0], *text[1:]


def _lower_case(text: EncoderInput) -> EncoderInput:
    if isinstance(text, str):
        return text.lower()
    return tuple(part.lower() for part in text)


def padded(rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
    """Stack each row's token ids and token types as [rows, tokens, 2], padded to the longest."""
    longest = max(len(ids) for ids, _ in rows)
    samples = np.full((len(rows), longest, 2), tasks.PADDING, np.int32)
    for sample, (ids, types) in zip(samples, rows, strict=True):
        sample[: len(ids), 0] = ids
        sample[: len(ids), 1] = types
    return samples


def document_samples(documents: list[Document], encoder: Encoder, length: int) -> tuple[np.ndarray, list[int]]:
    """Give the documents padded, longest first, and a label for each row of the model's output."""
    if documents[0].tokens:
        rows = [document.tokens[: min(length, encoder.longest)] for document in documents if document.tokens]
        return padded([(ids, [0] * len(ids)) for ids in sorted(rows, key=len, reverse=True)]), []
    if encoder.task == tasks.TOKENS and all(document.words for document in documents):
        encodings = encoder.encode([document.words for document in documents], length, split=True)
        labels = list(map(_token_labels, documents, encodings))
    else:
        inputs = [_encoder_input(documents, index, encoder.task) for index in range(len(documents))]
        encodings = encoder.encode(inputs, length)
        labels = [[document.label] if encoder.task == tasks.SEQUENCES else [] for document in documents]
    order = sorted(range(len(encodings)), key=lambda index: -len(encodings[index]))
    samples = padded([(encodings[index].ids, encodings[index].type_ids) for index in order])
    return samples, [encoder.label_id(label) for index in order for label in labels[index]]


def _encoder_input(documents: list[Document], index: int, task: str) -> EncoderInput:
    """Make one document into a text or a pair, whichever the task takes."""
    texts = _plain_texts(documents[index])
    if len(texts) == 2:
        takes_pairs = task in (tasks.SEQUENCES, tasks.SCORES)
        return texts if takes_pairs else texts[index % 2]
    if task != tasks.SCORES:
        return texts[0]
    # A reranker needs a query. Every second text gets one from its own words, and the next gets the same one.
    words = _plain_texts(documents[index - index % 2])[0].split()
    start = len(words) // 4
    return " ".join(words[start : start + QUERY_WORDS]), texts[0]


def _plain_texts(document: Document) -> tuple[str, ...]:
    return document.texts or ("\n".join(message["content"] for message in document.messages),)


def _token_labels(document: Document, encoding: Encoding) -> list[object]:
    """Give each word's label to its first token, and None to every other token."""
    word_labels: dict[int | None, object] = {}
    if isinstance(document.label, list):
        word_labels = dict(enumerate(document.label))
    return [word_labels.pop(word, None) for word in encoding.word_ids]
