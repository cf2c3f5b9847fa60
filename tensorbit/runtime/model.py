"""The model that `tensorbit.load` returns."""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil

from tensorbit.cpu.cores import available_cores
from tensorbit.devices import choose_device
from tensorbit.errors import TensorbitError, TooLong, explained
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.progress import size
from tensorbit.runtime.engine import Engine
from tensorbit.runtime.generation import Generation, Piece, Statistics, advance
from tensorbit.runtime.llama import CompiledEngine, is_compiled
from tensorbit.runtime.locating import locate
from tensorbit.runtime.messages import Prompt, plain_messages
from tensorbit.runtime.sampler import Sampling, require_count
from tensorbit.runtime.shelf import Shelf
from tensorbit.runtime.text import Text

USES = {
    tasks.LANGUAGE: "is a language model. Give it a prompt",
    tasks.IMAGES: "classifies images. Give it one with --image, or call classify",
    tasks.SEQUENCES: "classifies texts. Give it one with --prompt, or call classify",
    tasks.TOKENS: "classifies words. Give it a text with --prompt, or call classify",
    tasks.EMBEDDINGS: "embeds texts. Give it one with --prompt, or call embed",
    tasks.SCORES: "scores pairs of texts. Give it --prompt and --passage, or call rerank",
}


class Model:
    """Threads and streams may share it, and then take turns. `statistics` are those of the latest to start."""

    def __init__(self, store: Store, device: str = "cpu", threads: int | None = None) -> None:
        if threads is not None:
            require_count("threads", threads, 1)
        store.files = {name: read().__bytes__ for name, read in store.files.items()}  # the file may move, or go
        self._store, self.statistics, self._lock = store, Statistics(), threading.RLock()
        threads = threads or min(16, available_cores())  # more only queue for memory
        backend = choose_device(device)
        self._engine: Engine
        self._task = tasks.task_of(store.json("config.json"), store.files)
        if backend.name == "cpu" and self._task == tasks.LANGUAGE and is_compiled(store):
            self._engine = CompiledEngine(store, threads)
        else:
            from tensorbit.runtime.generic import GenericEngine

            self._engine = GenericEngine(store, backend.torch(), threads)
            self._task = self._engine.network.modality.task
        self._shelf = Shelf(self._engine, most=1)

    def _require(self, *allowed: str) -> None:
        if self._task not in allowed:
            raise TensorbitError(f"{self._store.path} {USES[self._task]}.")

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        self._require(tasks.LANGUAGE)
        return Vocabulary(self._store)

    @cached_property
    def _encoder(self) -> Any:
        from tensorbit.data.encoded import Encoder

        return Encoder(self._store)

    def generate(self, prompt: Prompt, max_tokens: int = 50, **options: Any) -> str:
        """The text that follows `prompt`. Takes the options of `stream`."""
        return "".join(self.stream(prompt, max_tokens, **options))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 50,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        chat: bool = False,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
    ) -> Iterator[str]:
        """The text that follows a string, or answers a list of messages, in pieces that are whole characters."""
        require_count("max-tokens", max_tokens)
        require_count("seed", 0 if seed is None else seed)
        sampling, ids = Sampling(temperature, top_k, top_p, repetition_penalty), self._encode(prompt, chat)
        ends = () if ignore_eos else self._ends(chat or not isinstance(prompt, str))
        text = Text(self._vocabulary, ids, stop)
        generation = Generation(ids, max_tokens, self._engine.context, sampling, seed, ends, text)
        return (piece.text for piece in self._run(generation) if piece.text)

    def score(self, prompt: Prompt, continuation: str | None = None) -> list[float]:
        """The log-probability of each token of `continuation`. Without one, of each of the prompt's but the first."""
        if not isinstance(continuation, str | None):
            raise TensorbitError("The continuation must be a string.")
        ids = self._encode(prompt, spare=0)
        whole = self._checked(ids + self._vocabulary.encode(continuation or "", special=False), spare=0)
        generation = Generation(whole, 0, self._engine.context, scored=1 if continuation is None else len(ids))
        return [chance.logprob for chance in self._complete(generation).scores]

    def _ends(self, chat: bool) -> set[int]:
        return self._vocabulary.turn_ends if chat else self._vocabulary.ends

    def _encode(self, prompt: Prompt, chat: bool = False, spare: int = 1) -> list[int]:
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        text = prompt if isinstance(prompt, str) else self._vocabulary.chat(plain_messages(prompt))
        return self._checked(self._vocabulary.encode(text, isinstance(prompt, str)) or [self._vocabulary.start], spare)

    def _checked(self, ids: list[int], spare: int = 1) -> list[int]:
        """The context must have `spare` positions left."""
        if max(ids) >= self._engine.vocabulary:
            raise TensorbitError(f"The model lacks token {max(ids)}. Use the model's own tokenizer.")
        if len(ids) + spare > self._engine.context:
            raise TooLong(
                f"The prompt has {len(ids)} tokens, and the model's context holds {self._engine.context}. Shorten it."
            )
        return ids

    def _run(self, generation: Generation) -> Iterator[Piece]:
        self.statistics, needed = generation.statistics, self._engine.cache_size(generation.capacity)
        if generation.done:
            return
        if needed > (memory := psutil.virtual_memory().total):
            raise TensorbitError(
                f"A KV cache for {generation.capacity} tokens takes {size(needed)}, and the machine has {size(memory)} "
                "of memory. Lower max-tokens."
            )
        try:
            with self._lock:
                self._shelf.start(generation)
            while not generation.done:
                with self._lock:
                    advance(self._engine, [generation])
                yield from generation.take()
        finally:
            with self._lock:
                self._shelf.finish(generation)
        if generation.error:
            raise generation.error

    def _complete(self, generation: Generation) -> Generation:
        generation.pieces = list(self._run(generation))
        return generation

    def classify(self, text: Any = None, *, image: str | os.PathLike[str] | None = None, truncate: bool = False) -> Any:
        """The likeliest label of a text or an image file, or each word with its label. A list gives a list."""
        self._require(tasks.IMAGES, *(() if image else (tasks.SEQUENCES, tasks.TOKENS)))
        from tensorbit.data.images import load_images
        from tensorbit.runtime import encoders

        engine: Any = self._engine
        names = engine.network.model.config.id2label
        if self._task == tasks.IMAGES:
            if not isinstance(file := image or text, str | os.PathLike):
                raise TensorbitError("Give the path of one image.")
            return str(names[int(engine.predict(load_images(self._store, [Path(file)])).argmax())])
        encodings, rows = self._predict(texts := encoders.strings(text), truncate)
        labels = (str(names[int(row.argmax())]) for row in rows)
        pairs = zip(texts, encodings, strict=True)
        found = [encoders.words(*pair, labels) if self._task == tasks.TOKENS else next(labels) for pair in pairs]
        return found[0] if isinstance(text, str) else found

    def embed(self, text: str | Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """A text's vector, or a row for each of a list."""
        self._require(tasks.EMBEDDINGS)
        from tensorbit.runtime.encoders import strings

        rows = self._predict(strings(text), truncate)[1]
        return rows[0] if isinstance(text, str) else rows

    def rerank(self, query: str, passages: Sequence[str], *, truncate: bool = False) -> list[float]:
        """Each passage's score, as the model gives it: the higher, the more relevant."""
        self._require(tasks.SCORES)
        from tensorbit.runtime.encoders import strings

        return self._predict([(strings([query])[0], text) for text in strings(passages)], truncate)[1][:, 0].tolist()

    def _predict(self, texts: Sequence[Any], truncate: bool) -> tuple[list[Any], np.ndarray]:
        from tensorbit.runtime import encoders

        found, engine = encoders.encode(self._encoder, texts, truncate), cast(Any, self._engine)
        return found, encoders.predict(engine, [(encoding.ids, encoding.type_ids) for encoding in found])


def load_model(path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None) -> Model:
    with explained():
        return Model(open_runnable(locate(path)), device, threads)
