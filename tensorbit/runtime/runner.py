"""A loaded model: its engine and tokenizer, and the calls that run one generation."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import psutil

from tensorbit.devices import choose_device
from tensorbit.errors import TensorbitError, TooLong, warn
from tensorbit.formats.store import Store
from tensorbit.machine import available_cores
from tensorbit.models import tasks
from tensorbit.models.thinking import ThinkingTags, thinking_tags
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.progress import size
from tensorbit.runtime.constraint import GrammarCompiler
from tensorbit.runtime.detokenizer import Detokenizer
from tensorbit.runtime.engine import Engine
from tensorbit.runtime.generation import Generation, Statistics, TokenOutput
from tensorbit.runtime.guessing.guesser import Guesser
from tensorbit.runtime.llama import CompiledEngine, is_compiled
from tensorbit.runtime.messages import Prompt, plain_messages
from tensorbit.runtime.sampler import require_count
from tensorbit.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from torch import Tensor

    from tensorbit.data.encoder_inputs import Encoder
    from tensorbit.runtime.generic import GenericEngine

MAX_DEFAULT_THREADS = 16  # more only queue for memory
USAGE = {
    tasks.LANGUAGE: "is a language model. Give it a prompt",
    tasks.IMAGES: "classifies images. Give it one with --image, or call classify",
    tasks.SEQUENCES: "classifies texts. Give it one with --prompt, or call classify",
    tasks.TOKENS: "classifies words. Give it a text with --prompt, or call classify",
    tasks.EMBEDDINGS: "embeds texts. Give it one with --prompt, or call embed",
    tasks.SCORES: "scores pairs of texts. Give it --prompt and --passage, or call rerank",
}


class Runner:
    """Runs generations on one model. Threads and streams may share it, and then share its steps."""

    def __init__(self, store: Store, device: str = "cpu", threads: int | None = None, guess: bool = True) -> None:
        if threads is None:
            threads = min(MAX_DEFAULT_THREADS, available_cores())
        else:
            require_count("threads", threads, 1)
        # Read now, since the file may be moved or deleted while the model is in use.
        store.files = {name: partial(bytes, read()) for name, read in store.files.items()}
        self.store = store
        self.statistics = Statistics()  # of the latest generation to start
        self._lock = threading.Lock()
        backend = choose_device(device)
        self.engine: Engine
        self.task = tasks.task_of(store.json("config.json"), store.files)
        if backend.name == "cpu" and self.task == tasks.LANGUAGE and is_compiled(store):
            self.engine = CompiledEngine(store, threads)
        else:
            from tensorbit.runtime.generic import GenericEngine

            self.engine = GenericEngine(store, backend.torch(), threads)
            self.task = self.engine.network.modality.task
        self.threads = threads
        self.guesser = Guesser(self.engine) if guess and isinstance(self.engine, CompiledEngine) else None
        self._scheduler = Scheduler(self.engine, guesser=self.guesser)

    def add_draft(self, store: Store) -> None:
        """Let a smaller model guess this one's tokens."""
        self.require(tasks.LANGUAGE)
        is_language_model = tasks.task_of(store.json("config.json"), store.files) == tasks.LANGUAGE
        if not (is_language_model and is_compiled(store)):
            raise TensorbitError(f"{store.path} cannot be a draft, since the compiled step does not run its family.")
        if Vocabulary(store).tokenizer.get_vocab() != self.vocabulary.tokenizer.get_vocab():
            raise TensorbitError(
                f"The draft {store.path} has another tokenizer than {self.store.path}. "
                "Give a smaller model of the same family."
            )
        if self.guesser:
            self.guesser.draft = CompiledEngine(store, self.threads)
        else:
            warn("The draft is not used, since only the compiled step on a CPU can take a guess back.")

    def require(self, *allowed: str) -> None:
        """Refuse a call that is meant for a model with another task."""
        if self.task not in allowed:
            raise TensorbitError(f"{self.store.path} {USAGE[self.task]}.")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        self.require(tasks.LANGUAGE)
        return Vocabulary(self.store)

    @cached_property
    def thinking_tags(self) -> ThinkingTags | None:
        return thinking_tags(self.vocabulary)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.vocabulary, self.engine.vocabulary)

    @cached_property
    def encoder(self) -> "Encoder":
        from tensorbit.data.encoder_inputs import Encoder

        return Encoder(self.store)

    @property
    def generic_engine(self) -> "GenericEngine":
        """The engine of a model that does not generate, which is never the compiled one."""
        from tensorbit.runtime.generic import GenericEngine

        assert isinstance(self.engine, GenericEngine)
        return self.engine

    def predict(self, samples: "Tensor") -> np.ndarray:
        return self.generic_engine.predict(samples)

    def ends(self, chat: bool) -> set[int]:
        """Return the tokens that end a chat's answer, or a plain text."""
        return self.vocabulary.turn_ends if chat else self.vocabulary.ends

    def detokenizer(self, prompt: Sequence[int], chat: bool, stop: str | Sequence[str] | None = None) -> Detokenizer:
        """A plain text goes on from its prompt. A chat's answer is a new text, which keeps the tags of its thoughts."""
        if not chat:
            return Detokenizer(self.vocabulary, prompt, stop)
        tags = self.vocabulary.added_in(self.thinking_tags or ())
        return Detokenizer(self.vocabulary, stop=stop, shown=tags.values())

    def encode(
        self, prompt: Prompt, chat: bool = False, spare: int = 1, variables: Mapping[str, object] | None = None
    ) -> list[int]:
        """Tokenize a prompt. Messages go through the chat template, and with `chat` a string does too."""
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            return self.tokenize(prompt, special=True, spare=spare)
        text = self.vocabulary.chat(plain_messages(prompt), variables=variables)
        return self.tokenize(text, special=False, spare=spare)

    def tokenize(self, text: str, special: bool, spare: int = 1) -> list[int]:
        context = self.engine.context
        if self.vocabulary.enough_of(text, context) != text:
            raise TooLong(f"The prompt has more tokens than the {context} that the model's context holds. Shorten it.")
        return self.checked(self.vocabulary.encode(text, special) or [self.vocabulary.start], spare)

    def checked(self, ids: list[int], spare: int = 1) -> list[int]:
        """Return `ids` if the model knows them all, and they leave `spare` positions of its context free."""
        if max(ids) >= self.engine.vocabulary:
            raise TensorbitError(f"The model lacks token {max(ids)}. Use the model's own tokenizer.")
        if len(ids) + spare > self.engine.context:
            raise TooLong(
                f"The prompt has {len(ids)} tokens, and the model's context holds {self.engine.context}. Shorten it."
            )
        return ids

    def run(self, generation: Generation) -> Iterator[TokenOutput]:
        """Run a generation, and yield its outputs as they come."""
        self.statistics = generation.statistics
        if generation.done:
            return
        self._require_memory(generation.capacity)
        self._scheduler.submit([generation])
        try:
            while not generation.done or generation.pieces:
                with self._lock:
                    generation.is_paused = False
                    if not generation.done:
                        self._scheduler.step()
                    outputs = generation.take()
                    generation.is_paused = bool(outputs)
                yield from outputs
        finally:
            generation.aborted = True
        if generation.error:
            raise generation.error

    def complete(self, generation: Generation) -> Generation:
        """Run a generation to its end, and leave all its outputs in it."""
        generation.pieces = list(self.run(generation))
        return generation

    def cache_size(self, capacity: int) -> int:
        return self._scheduler.cache_size(capacity)

    def _require_memory(self, capacity: int) -> None:
        needed = self.cache_size(capacity)
        memory = psutil.virtual_memory().total
        if needed > memory:
            raise TensorbitError(
                f"A KV cache for {capacity} tokens takes {size(needed)}, and the machine has {size(memory)} "
                "of memory. Lower max-tokens."
            )
