"""A loaded model: its engine and tokenizer, and the loop that runs one generation."""

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import psutil

from tensorbit.devices import choose_device
from tensorbit.errors import TensorbitError, TooLong
from tensorbit.formats.store import Store
from tensorbit.machine import available_cores
from tensorbit.models import tasks
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.progress import size
from tensorbit.runtime.engine import Engine
from tensorbit.runtime.generation import Generation, Piece, Statistics, advance
from tensorbit.runtime.llama import CompiledEngine, is_compiled
from tensorbit.runtime.messages import Prompt, plain_messages
from tensorbit.runtime.prefix_cache import Shelf
from tensorbit.runtime.sampler import require_count

USES = {
    tasks.LANGUAGE: "is a language model. Give it a prompt",
    tasks.IMAGES: "classifies images. Give it one with --image, or call classify",
    tasks.SEQUENCES: "classifies texts. Give it one with --prompt, or call classify",
    tasks.TOKENS: "classifies words. Give it a text with --prompt, or call classify",
    tasks.EMBEDDINGS: "embeds texts. Give it one with --prompt, or call embed",
    tasks.SCORES: "scores pairs of texts. Give it --prompt and --passage, or call rerank",
}


class Runner:
    """Threads and streams may share it, and then take turns. `statistics` are those of the latest to start."""

    def __init__(self, store: Store, device: str = "cpu", threads: int | None = None) -> None:
        if threads is not None:
            require_count("threads", threads, 1)
        store.files = {name: read().__bytes__ for name, read in store.files.items()}  # the file may move, or go
        self.store, self.statistics, self._lock = store, Statistics(), threading.RLock()
        threads = threads or min(16, available_cores())  # more only queue for memory
        backend = choose_device(device)
        self.engine: Engine
        self.task = tasks.task_of(store.json("config.json"), store.files)
        if backend.name == "cpu" and self.task == tasks.LANGUAGE and is_compiled(store):
            self.engine = CompiledEngine(store, threads)
        else:
            from tensorbit.runtime.generic import GenericEngine

            self.engine = GenericEngine(store, backend.torch(), threads)
            self.task = self.engine.network.modality.task
        self._shelf = Shelf(self.engine, most=1)

    def require(self, *allowed: str) -> None:
        if self.task not in allowed:
            raise TensorbitError(f"{self.store.path} {USES[self.task]}.")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        self.require(tasks.LANGUAGE)
        return Vocabulary(self.store)

    @cached_property
    def encoder(self) -> Any:
        from tensorbit.data.encoded import Encoder

        return Encoder(self.store)

    def ends(self, chat: bool) -> set[int]:
        return self.vocabulary.turn_ends if chat else self.vocabulary.ends

    def encode(self, prompt: Prompt, chat: bool = False, spare: int = 1) -> list[int]:
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        text = prompt if isinstance(prompt, str) else self.vocabulary.chat(plain_messages(prompt))
        return self.checked(self.vocabulary.encode(text, isinstance(prompt, str)) or [self.vocabulary.start], spare)

    def checked(self, ids: list[int], spare: int = 1) -> list[int]:
        """The context must have `spare` positions left."""
        if max(ids) >= self.engine.vocabulary:
            raise TensorbitError(f"The model lacks token {max(ids)}. Use the model's own tokenizer.")
        if len(ids) + spare > self.engine.context:
            raise TooLong(
                f"The prompt has {len(ids)} tokens, and the model's context holds {self.engine.context}. Shorten it."
            )
        return ids

    def run(self, generation: Generation) -> Iterator[Piece]:
        self.statistics, needed = generation.statistics, self.engine.cache_size(generation.capacity)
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
                    advance(self.engine, [generation])
                yield from generation.take()
        finally:
            with self._lock:
                self._shelf.finish(generation)
        if generation.error:
            raise generation.error

    def complete(self, generation: Generation) -> Generation:
        generation.pieces = list(self.run(generation))
        return generation
