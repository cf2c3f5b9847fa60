"""The model that `tensorbit.load` returns: the public calls, and nothing else."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding

from tensorbit.errors import TensorbitError, explained
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.vocabulary import NO_THINKING
from tensorbit.runtime.constraint import json_grammar
from tensorbit.runtime.generation import Generation, Statistics
from tensorbit.runtime.messages import Prompt
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.sampler import Sampling, require_count
from tensorbit.schemas import Schema, checked_schema

NO_GUESSES = "none"
MAX_TOKENS = 50
MAX_JSON_TOKENS = 512  # since JSON that is cut short is of no use

ModelName = str | os.PathLike[str]


class Model:
    """A loaded model. Threads and streams may share it."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def statistics(self) -> Statistics:
        """The counts and times of the latest generation to start."""
        return self._runner.statistics

    def generate(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> str:
        """Return the text that follows `prompt`. This takes the options of `stream`."""
        return "".join(self.stream(prompt, max_tokens, **options))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        chat: bool = False,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
        schema: Schema | None = None,
    ) -> Iterator[str]:
        """Yield the text that follows a string, or answers a list of messages, in pieces that are whole characters."""
        if max_tokens is None:
            max_tokens = MAX_TOKENS if schema is None else MAX_JSON_TOKENS
        require_count("max-tokens", max_tokens)
        if seed is not None:
            require_count("seed", seed)
        runner = self._runner
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        ids = runner.encode(prompt, chat, variables=None if schema is None else NO_THINKING)
        is_chat = chat or not isinstance(prompt, str)
        ends = () if ignore_eos else runner.ends(is_chat)
        constraint = None
        if schema is not None:
            constraint = runner.grammars.compile(json_grammar(checked_schema(schema)))
            ends = constraint.ends
            stop = None  # which could cut the JSON short
        text = runner.detokenizer(ids, is_chat, stop)
        generation = Generation(
            ids, max_tokens, runner.engine.context, sampling, seed, ends, text, constraint=constraint
        )
        return (output.text for output in runner.run(generation) if output.text)

    def score(self, prompt: Prompt, continuation: str | None = None) -> list[float]:
        """Return the log-probability of each token of `continuation`, or else of the prompt after its first."""
        if not isinstance(continuation, str | None):
            raise TensorbitError("The continuation must be a string.")
        runner = self._runner
        ids = runner.encode(prompt, spare=0)
        first_scored = 1
        if continuation is not None:
            first_scored = len(ids)
            ids = runner.checked(ids + runner.vocabulary.encode(continuation, special=False), spare=0)
        generation = Generation(ids, 0, runner.engine.context, scored=first_scored)
        return [score.logprob for score in runner.complete(generation).scores]

    def classify(self, text: Any = None, *, image: str | os.PathLike[str] | None = None, truncate: bool = False) -> Any:
        """Return the likeliest label of a text or an image file, or each word with its label. A list gives a list.

        A model that gives several labels at once returns a list of all that hold, the likeliest first.
        """
        if image or self._runner.task == tasks.IMAGES:
            return self._classify_image(image or text)
        self._runner.require(tasks.SEQUENCES, tasks.TOKENS)
        from tensorbit.runtime.encoders import as_texts, label_words

        texts = as_texts(text)
        encodings, rows = self._predict(texts, truncate)
        results: Sequence[object]
        if self._runner.task == tasks.TOKENS:
            labels = (self._label(row.argmax()) for row in rows)
            results = [label_words(one, encoding, labels) for one, encoding in zip(texts, encodings, strict=True)]
        else:
            results = [self._labels(row) for row in rows]
        return results[0] if isinstance(text, str) else results

    def embed(self, text: str | Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """Return a text's vector, or a row for each text of a list."""
        self._runner.require(tasks.EMBEDDINGS)
        from tensorbit.runtime.encoders import as_texts

        _, vectors = self._predict(as_texts(text), truncate)
        return vectors[0] if isinstance(text, str) else vectors

    def rerank(self, query: str, passages: Sequence[str], *, truncate: bool = False) -> list[float]:
        """Return each passage's score, as the model gives it: the higher, the more relevant."""
        self._runner.require(tasks.SCORES)
        from tensorbit.runtime.encoders import as_texts

        (query,) = as_texts([query])
        _, scores = self._predict([(query, passage) for passage in as_texts(passages)], truncate)
        return scores[:, 0].tolist()

    def _classify_image(self, file: object) -> str | list[str]:
        self._runner.require(tasks.IMAGES)
        from tensorbit.data.images import load_images

        if not isinstance(file, str | os.PathLike):
            raise TensorbitError("Give the path of one image.")
        pixels = load_images(self._runner.store, [Path(file)])
        return self._labels(self._runner.generic_engine.predict(pixels)[0])

    def _labels(self, logits: np.ndarray) -> str | list[str]:
        if self._runner.generic_engine.network.modality.multi_label:
            return [self._label(index) for index in np.argsort(-logits) if logits[index] > 0]
        return self._label(logits.argmax())

    def _label(self, index: np.integer) -> str:
        return str(self._runner.generic_engine.network.model.config.id2label[int(index)])

    def _predict(self, texts: Sequence[str | tuple[str, str]], truncate: bool) -> tuple[list[Encoding], np.ndarray]:
        from tensorbit.runtime import encoders

        encodings = encoders.encode(self._runner.encoder, texts, truncate)
        rows = [(encoding.ids, encoding.type_ids) for encoding in encodings]
        return encodings, encoders.predict(self._runner.generic_engine, rows)


def load_model(path: ModelName, *, device: str, threads: int | None, draft: ModelName | None) -> Model:
    with explained():
        return Model(start_runner(open_runnable(locate(path)), device, threads, draft))


def start_runner(store: Store, device: str, threads: int | None, draft: ModelName | None) -> Runner:
    """Without a `draft`, guesses come from the text so far. With NO_GUESSES there are none."""
    runner = Runner(store, device, threads, guess=draft != NO_GUESSES)
    if draft not in (None, NO_GUESSES):
        draft_store = open_runnable(locate(str(draft)))
        draft_store.mapper.copies = store.mapper.copies
        runner.add_draft(draft_store)
    return runner


def locate(name: ModelName) -> Path:
    """Return the path of a model. One that is named hf://OWNER/NAME is fetched into the user's Hugging Face cache."""
    if not str(name).startswith("hf://"):
        return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown ~user)
    from tensorbit.hub.containers import pull

    return pull(str(name))
