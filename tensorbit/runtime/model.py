"""The model that `tensorbit.load` returns: the public calls, and nothing else."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from tensorbit.errors import TensorbitError, explained
from tensorbit.formats.opening import open_runnable
from tensorbit.models import tasks
from tensorbit.runtime.generation import Generation, Statistics
from tensorbit.runtime.messages import Prompt
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.sampler import Sampling, require_count
from tensorbit.runtime.text import Text


class Model:
    """Threads and streams may share it, and then take turns."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def statistics(self) -> Statistics:
        """Of the latest generation to start."""
        return self._runner.statistics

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
        runner, sampling = self._runner, Sampling(temperature, top_k, top_p, repetition_penalty)
        ids, ends = runner.encode(prompt, chat), () if ignore_eos else runner.ends(chat or not isinstance(prompt, str))
        text = Text(runner.vocabulary, ids, stop)
        generation = Generation(ids, max_tokens, runner.engine.context, sampling, seed, ends, text)
        return (piece.text for piece in runner.run(generation) if piece.text)

    def score(self, prompt: Prompt, continuation: str | None = None) -> list[float]:
        """The log-probability of each token of `continuation`. Without one, of each of the prompt's but the first."""
        if not isinstance(continuation, str | None):
            raise TensorbitError("The continuation must be a string.")
        runner = self._runner
        ids = runner.encode(prompt, spare=0)
        whole = runner.checked(ids + runner.vocabulary.encode(continuation or "", special=False), spare=0)
        generation = Generation(whole, 0, runner.engine.context, scored=1 if continuation is None else len(ids))
        return [chance.logprob for chance in runner.complete(generation).scores]

    def classify(self, text: Any = None, *, image: str | os.PathLike[str] | None = None, truncate: bool = False) -> Any:
        """The likeliest label of a text or an image file, or each word with its label. A list gives a list."""
        self._runner.require(tasks.IMAGES, *(() if image else (tasks.SEQUENCES, tasks.TOKENS)))
        from tensorbit.data.images import load_images
        from tensorbit.runtime import encoders

        engine: Any = self._runner.engine
        names = engine.network.model.config.id2label
        if self._runner.task == tasks.IMAGES:
            if not isinstance(file := image or text, str | os.PathLike):
                raise TensorbitError("Give the path of one image.")
            return str(names[int(engine.predict(load_images(self._runner.store, [Path(file)])).argmax())])
        encodings, rows = self._predict(texts := encoders.strings(text), truncate)
        labels = (str(names[int(row.argmax())]) for row in rows)
        pairs = zip(texts, encodings, strict=True)
        found = [encoders.words(*pair, labels) if self._runner.task == tasks.TOKENS else next(labels) for pair in pairs]
        return found[0] if isinstance(text, str) else found

    def embed(self, text: str | Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """A text's vector, or a row for each of a list."""
        self._runner.require(tasks.EMBEDDINGS)
        from tensorbit.runtime.encoders import strings

        rows = self._predict(strings(text), truncate)[1]
        return rows[0] if isinstance(text, str) else rows

    def rerank(self, query: str, passages: Sequence[str], *, truncate: bool = False) -> list[float]:
        """Each passage's score, as the model gives it: the higher, the more relevant."""
        self._runner.require(tasks.SCORES)
        from tensorbit.runtime.encoders import strings

        return self._predict([(strings([query])[0], text) for text in strings(passages)], truncate)[1][:, 0].tolist()

    def _predict(self, texts: Sequence[Any], truncate: bool) -> tuple[list[Any], np.ndarray]:
        from tensorbit.runtime import encoders

        found, engine = encoders.encode(self._runner.encoder, texts, truncate), cast(Any, self._runner.engine)
        return found, encoders.predict(engine, [(encoding.ids, encoding.type_ids) for encoding in found])


def load_model(path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None) -> Model:
    with explained():
        return Model(Runner(open_runnable(locate(path)), device, threads))


def locate(name: str | os.PathLike[str]) -> Path:
    """A path, or hf://OWNER/NAME, which is fetched into the user's Hugging Face cache."""
    if not str(name).startswith("hf://"):
        return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown ~user)
    from tensorbit.hub.containers import pull

    return pull(str(name))
