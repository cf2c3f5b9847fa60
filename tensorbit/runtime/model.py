"""The model that `tensorbit.load` returns."""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from tensorbit.cpu.cores import available_cores
from tensorbit.devices import choose_device
from tensorbit.errors import TensorbitError, TooLong, explained
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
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
        if backend.name == "cpu" and is_compiled(store):
            self._engine = CompiledEngine(store, threads)
        else:
            from tensorbit.runtime.generic import GenericEngine

            self._engine = GenericEngine(store, backend.torch(), threads)
        self._shelf = Shelf(self._engine, most=1)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        if not self._engine.vocabulary:
            raise TensorbitError(f"{self._store.path} classifies images. Give it one with --image, or call classify.")
        return Vocabulary(self._store)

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

    def classify(self, image: str | os.PathLike[str]) -> str:
        """The likeliest label of an image file."""
        from tensorbit.data.images import load_images
        from tensorbit.runtime.generic import GenericEngine

        if not isinstance(self._engine, GenericEngine) or not self._engine.network.vision:
            raise TensorbitError(f"{self._store.path} is a language model. Give it a prompt.")
        logits = self._engine.classify(load_images(self._store, [Path(image)])[0])
        return str(self._engine.network.model.config.id2label[int(logits.argmax())])


def load_model(path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None) -> Model:
    with explained():
        return Model(open_runnable(locate(path)), device, threads)
