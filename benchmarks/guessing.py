"""What speculative decoding gains, as multiples of the speed of plain decoding. A language model wrote the requests."""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tensorbit
from benchmarks.common import SMOLLM_LARGE, WORK, machine, model_folder, planned, print_table, workflow
from benchmarks.decode import medians
from tensorbit.formats.container import Container
from tensorbit.runtime.engine import SequenceInput
from tensorbit.runtime.llama import CompiledEngine

REQUESTS = Path(__file__).with_name("requests.jsonl")
STEP_TOKENS = 1, 2, 3, 4, 6, 8
CONTEXT = 128  # tokens before a step that is timed
ROUNDS = 15


def _rounded(model: str, bits: int, threads: int) -> Path:
    """A dense container, rounded to nearest."""
    if model.endswith(".tbm"):
        return Path(model)
    source = model_folder(model)
    results = WORK / "decode" / source.name
    workflow(results, "merge", threads, model=source, method="magnitude", sparsity="none", bits=bits)
    return planned(results, "merge")[0] / "model.tbm"


def _step_costs(file: Path, threads: int) -> list[str]:
    engine = CompiledEngine(Container(file), threads)
    cache = engine.cache(CONTEXT + max(STEP_TOKENS))
    while len(cache.tokens) < CONTEXT:
        engine.step([SequenceInput(cache, list(range(engine.batch)), 0)])

    def step_seconds(count: int) -> float:
        del cache.tokens[CONTEXT:]
        began = time.perf_counter()
        engine.step([SequenceInput(cache, list(range(count)), count)])
        return time.perf_counter() - began

    seconds = medians({count: partial(step_seconds, count) for count in STEP_TOKENS}, ROUNDS)
    return [f"{seconds[count] / seconds[1]:.2f}" for count in STEP_TOKENS]


def _rows(file: Path, draft: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    models = [tensorbit.load(file, threads=options.threads, draft=one) for one in ("none", None, draft)]
    for model in models:
        model.generate("Hello", 16, chat=True, temperature=0)  # warms up
    gains = defaultdict(list)
    for line in REQUESTS.read_text("utf-8").splitlines()[:: options.every]:
        kind, request = json.loads(line).values()
        sampling = {"temperature": options.temperature, "seed": 0}
        answers = {model.generate(request, options.tokens, chat=True, **sampling) for model in models}
        assert len(answers) == 1, f"guessing changed the answer to {request!r}"
        plain, *guessing = (model.statistics.tokens_per_second for model in models)
        for group in (kind, "all"):
            gains[group].append([speed / plain for speed in guessing])
    for group in sorted(gains, key=lambda name: name == "all"):
        cells = [
            f"{statistics.geometric_mean(column):.2f} ({min(column):.2f})" for column in zip(*gains[group], strict=True)
        ]
        yield [group, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM_LARGE, help="a model.tbm, or a model to round to 4 bits")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="likewise, at 5 bits")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--every", type=int, default=1, help="take only every nth request")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    file, draft = _rounded(options.model, 4, options.threads), _rounded(options.draft, 5, options.threads)
    print(f"{machine(options.threads)}. Each cell has the geometric mean, and the least of any request.")
    print_table(("Tokens in a step", *map(str, STEP_TOKENS)), [["Its time", *_step_costs(file, options.threads)]])
    print_table(("Requests", "From the text", "With the draft"), _rows(file, draft, options))


if __name__ == "__main__":
    main()
