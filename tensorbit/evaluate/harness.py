"""Run lm-evaluation-harness's tasks through our runtime. Importing this needs the `eval` extra."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tensorbit.errors import TensorbitError, first_line, suggest
from tensorbit.progress import track
from tensorbit.runtime.detokenizer import Detokenizer
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.sampler import Sampling

KNOWN_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
MAX_HINT = 200  # characters; a longer hint lists all of the harness's tasks

TaskMetrics = dict[str, dict[str, float]]  # by task, and then by the harness's "metric,filter"
ScoreRequest = tuple[tuple[str, str], list[int], list[int]]  # a context and its continuation: as texts, and as tokens


class Runtime(TemplateLM):
    """Our runtime as a model of the harness, which gives these methods their names."""

    def __init__(self, model: Runner) -> None:
        super().__init__()
        self.model = model
        self.vocabulary = model.vocabulary
        self.max_length = model.engine.context

    @property
    def eot_token_id(self) -> int:
        return min(self.vocabulary.ends, default=self.vocabulary.start)

    @property
    def prefix_token_id(self) -> int:
        return self.vocabulary.start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            tokens = self.vocabulary.encode(string, special=False)
            has_start_token = bool(tokens) and tokens[0] == self.vocabulary.start
            add_special_tokens = not has_start_token
        return self.vocabulary.encode(string, add_special_tokens)

    def _loglikelihood_tokens(self, requests: Sequence[ScoreRequest], **_: object) -> list[tuple[float, bool]]:
        return [self._score(context, continuation) for _, context, continuation in track(requests, "tasks: score")]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in track(requests, "tasks: score"):
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
            scores = [self._score(*make_disjoint_window(window)) for window in windows]
            totals.append(sum(logprob for logprob, _ in scores))
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        texts = []
        for index, request in enumerate(track(requests, "tasks: generate")):
            context, gen_kwargs = request.args
            texts.append(self._generate(context, normalize_gen_kwargs(gen_kwargs), seed=index))
        return texts

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """Return the continuation's log-probability, and whether greedy decoding gives it."""
        room = self.max_length + 1 - len(continuation)  # the last token is scored, and never fed
        if room < 1:
            raise TensorbitError(f"A task's answer has more than the model's {self.max_length} tokens.")
        prompt = context[-room:] or [self.prefix_token_id]
        generation = Generation(prompt + continuation, 0, self.max_length, top=1, scored=len(prompt))
        scores = self.model.complete(generation).scores
        is_greedy = all(score.top[0][0] == score.token for score in scores)
        return sum(score.logprob for score in scores), is_greedy

    def _generate(self, context: str, options: dict[str, Any], seed: int) -> str:
        if unknown := options.keys() - KNOWN_OPTIONS:
            raise TensorbitError(f"A task asks for {', '.join(sorted(unknown))}, which the runtime lacks.")
        max_tokens = options["max_gen_toks"]
        room = self.max_length - max_tokens
        if room < 1:
            raise TensorbitError(f"A task asks for {max_tokens} tokens, and the context holds {self.max_length}.")
        prompt = self.tok_encode(context)[-room:] or [self.prefix_token_id]
        temperature = float(options.get("temperature", 1)) if options["do_sample"] else 0.0
        sampling = Sampling(temperature, options.get("top_k") or 0, options.get("top_p") or 1.0)
        stops = handle_stop_sequences(options.get("until"), None)
        text = Detokenizer(self.vocabulary, prompt, [stop for stop in stops if stop])
        generation = Generation(prompt, max_tokens, self.max_length, sampling, seed, self.vocabulary.ends, text)
        new_tokens = self.model.complete(generation).tokens[len(prompt) :]
        return str(postprocess_generated_text(self.vocabulary.tokenizer.decode(new_tokens), stops, None))


def find_tasks(names: list[str], folder: Path | None) -> TaskManager:
    """Tasks in `folder` come first. The harness's own are indexed only when one is needed, as that is slow."""
    if folder and not folder.is_dir():
        raise TensorbitError(f"There is no folder {folder}. Give the folder of the tasks' YAML files.")
    for include_defaults in (False, True):
        manager = TaskManager(include_path=str(folder) if folder else None, include_defaults=include_defaults)
        unknown = [name for name in names if not manager.match_tasks([name])]
        if not unknown:
            return manager
    hint = suggest(unknown[0], manager.all_tasks)
    if len(hint) >= MAX_HINT:
        hint = "Check the name."
    raise TensorbitError(f"The harness has no task {unknown[0]!r}. {hint}")


def run_tasks(model: Runner, names: list[str], manager: TaskManager, limit: int | None) -> TaskMetrics:
    try:
        with redirect_stdout(sys.stderr):
            tasks = manager.match_tasks(names)
            output = simple_evaluate(Runtime(model), tasks=tasks, task_manager=manager, limit=limit, log_samples=False)
    except TensorbitError:
        raise
    except Exception as error:  # such as a data set that cannot be fetched
        raise TensorbitError(f"The harness failed: {type(error).__name__}: {first_line(error)}") from error
    # Beside its metrics, a task's results hold its alias, and "N/A" for a standard error that is unknown.
    return {
        task: {name: float(value) for name, value in results.items() if "," in name and not isinstance(value, str)}
        for task, results in output["results"].items()
    }
