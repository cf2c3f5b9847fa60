"""Run lm-evaluation-harness's tasks through our runtime. Importing this needs the `eval` extra."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tensorbit.errors import TensorbitError, first_line, suggest
from tensorbit.progress import track
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.text import Text

KNOWN_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


class Runtime(TemplateLM):
    def __init__(self, model: Runner) -> None:
        super().__init__()
        self.model, self.vocabulary, self.engine = model, model.vocabulary, model.engine

    @property
    def eot_token_id(self) -> int:
        return min(self.vocabulary.ends, default=self.vocabulary.start)

    @property
    def prefix_token_id(self) -> int:
        return self.vocabulary.start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        started = self.vocabulary.encode(string, special=False)[:1] == [self.vocabulary.start]
        return self.vocabulary.encode(string, not started if add_special_tokens is None else add_special_tokens)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return [self._score(context, continuation) for _, context, continuation in track(requests, "tasks: score")]

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """The continuation's log-probability, and whether greedy decoding gives it."""
        if (room := self.engine.context + 1 - len(continuation)) < 1:
            raise TensorbitError(f"A task's answer has more than the model's {self.engine.context} tokens.")
        given = context[-room:] or [self.prefix_token_id]
        generation = Generation(given + continuation, 0, self.engine.context, top=1, scored=len(given))
        scores = self.model.complete(generation).scores
        return sum(chance.logprob for chance in scores), all(chance.top[0][0] == chance.token for chance in scores)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in track(requests, "tasks: score"):
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.engine.context, 1)
            totals.append(sum(self._score(*make_disjoint_window(window))[0] for window in windows))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        asked = track(requests, "tasks: generate")
        return [self._generate(seed, *request.args) for seed, request in enumerate(asked)]

    def _generate(self, seed: int, context: str, options: dict[str, Any]) -> str:
        given: Any = normalize_gen_kwargs(options)
        if unknown := given.keys() - KNOWN_OPTIONS:
            raise TensorbitError(f"A task asks for {', '.join(sorted(unknown))}, which the runtime lacks.")
        stops, count = handle_stop_sequences(given.get("until"), None), given["max_gen_toks"]
        if count >= self.engine.context:
            raise TensorbitError(f"A task asks for {count} tokens, and the context holds {self.engine.context}.")
        temperature = float(given.get("temperature", 1)) if given["do_sample"] else 0.0
        sampling = Sampling(temperature, given.get("top_k") or 0, given.get("top_p") or 1.0)
        prompt = self.tok_encode(context)[count - self.engine.context :] or [self.prefix_token_id]
        ending = Text(self.vocabulary, prompt, [stop for stop in stops if stop])
        generation = Generation(prompt, count, self.engine.context, sampling, seed, self.vocabulary.ends, ending)
        text = self.vocabulary.tokenizer.decode(self.model.complete(generation).tokens[len(prompt) :])
        return str(postprocess_generated_text(text, stops, None))


def find_tasks(names: list[str], folder: Path | None) -> TaskManager:
    """Tasks in `folder` come first. The harness's own are indexed only when one is needed, as that is slow."""
    if folder and not folder.is_dir():
        raise TensorbitError(f"There is no folder {folder}. Give the folder of the tasks' YAML files.")
    for defaults in (False, True):
        manager = TaskManager(include_path=folder and str(folder), include_defaults=defaults)
        if not (unknown := [name for name in names if not manager.match_tasks([name])]):
            return manager
    hint = suggest(unknown[0], manager.all_tasks)
    raise TensorbitError(f"The harness has no task {unknown[0]!r}. {hint if len(hint) < 200 else 'Check the name.'}")


def run_tasks(model: Runner, names: list[str], manager: TaskManager, limit: int | None) -> dict[str, dict[str, float]]:
    """Each task's metrics, under the harness's names."""
    try:
        with redirect_stdout(sys.stderr):
            tasks: Any = manager.match_tasks(names)
            found = simple_evaluate(Runtime(model), tasks=tasks, task_manager=manager, limit=limit, log_samples=False)
    except TensorbitError:
        raise
    except Exception as error:  # such as a data set that cannot be fetched
        raise TensorbitError(f"The harness failed: {type(error).__name__}: {first_line(error)}") from error
    assert found is not None
    return {
        task: {name: float(value) for name, value in metrics.items() if "," in name and not isinstance(value, str)}
        for task, metrics in found["results"].items()
    }
