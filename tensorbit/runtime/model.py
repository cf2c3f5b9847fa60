"""The model that `tensorbit.load` returns."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tensorbit.cpu.cores import available_cores
from tensorbit.devices import choose_device
from tensorbit.errors import TensorbitError, explained
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.llama import CompiledEngine, is_compiled
from tensorbit.runtime.sampler import Sampling


class Engine(Protocol):
    context: int
    vocabulary: int

    def start(self, capacity: int) -> None: ...

    def feed(self, tokens: Sequence[int]) -> np.ndarray: ...


@dataclass
class Statistics:
    """About the latest generation. `stopped` is "length", "end" or "context"."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    tokens: int = 0
    steps: int = 0  # passes after the prompt's
    step_seconds: float = 0.0
    stopped: str = "length"

    @property
    def tokens_per_second(self) -> float:
        return self.steps / self.step_seconds if self.steps else 0.0


class Model:
    """Generates one sequence at a time."""

    def __init__(self, store: Store, device: str = "cpu", threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise TensorbitError("threads must be 1 or more.")
        self._store, self.statistics = store, Statistics()
        threads = threads or min(16, available_cores())  # more only queue for memory
        backend = choose_device(device)
        self._engine: Engine
        if backend.name == "cpu" and is_compiled(store):
            self._engine = CompiledEngine(store, threads)
        else:
            from tensorbit.runtime.generic import GenericEngine

            self._engine = GenericEngine(store, backend.torch(), threads)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        if not self._engine.vocabulary:
            raise TensorbitError(f"{self._store.path} classifies images. Give it one with --image, or call classify.")
        return Vocabulary(self._store)

    def generate(self, prompt: str, max_tokens: int = 50, **options: Any) -> str:
        """The text that follows `prompt`. Takes the options of `stream`."""
        return "".join(self.stream(prompt, max_tokens, **options))

    def stream(
        self,
        prompt: str,
        max_tokens: int = 50,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        chat: bool = False,
    ) -> Iterator[str]:
        """The text that follows `prompt`, in pieces that are whole characters."""
        if max_tokens < 0 or (seed or 0) < 0:
            raise TensorbitError("max-tokens and seed must be 0 or more.")
        ids = self._encode(prompt, chat)
        ends = set() if ignore_eos else self._vocabulary.ends
        tokens = self._tokens(ids, max_tokens, Sampling(temperature, top_k, top_p), seed, ends)
        return self._vocabulary.pieces(ids, tokens)

    def _encode(self, prompt: str, chat: bool = False) -> list[int]:
        text = self._vocabulary.chat([{"role": "user", "content": prompt}]) if chat else prompt
        ids = self._vocabulary.encode(text, special=not chat) or [self._vocabulary.start]
        if max(ids) >= self._engine.vocabulary:
            raise TensorbitError(f"The tokenizer gives token {max(ids)}, which the model lacks. Use the model's own.")
        if len(ids) >= self._engine.context:
            raise TensorbitError(
                f"The prompt has {len(ids)} tokens, and the model's context holds {self._engine.context}. Shorten it."
            )
        return ids

    def _tokens(
        self, prompt: list[int], count: int, sampling: Sampling, seed: int | None, ends: set[int]
    ) -> Iterator[int]:
        engine, random = self._engine, np.random.default_rng(seed)
        room = min(count, engine.context - len(prompt))
        self.statistics = statistics = Statistics(len(prompt))
        engine.start(len(prompt) + room)
        fed = prompt
        for step in range(room):
            if self.statistics is not statistics:
                raise TensorbitError("A newer generation has replaced this one. Load a model for each stream.")
            began = time.perf_counter()
            fed = [sampling.choose(engine.feed(fed), random)]
            if step:
                statistics.steps += 1
                statistics.step_seconds += time.perf_counter() - began
            else:
                statistics.prompt_seconds = time.perf_counter() - began
            if fed[0] in ends:
                statistics.stopped = "end"
                return
            statistics.tokens += 1
            yield fed[0]
        if room < count:
            statistics.stopped = "context"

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
        return Model(open_runnable(Path(path).expanduser()), device, threads)
