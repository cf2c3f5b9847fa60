"""What speculative decoding gains, here and in llama.cpp. A language model wrote the requests."""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

import tensorbit
from benchmarks.common import BIN, SMOLLM_LARGE, machine, model_folder, print_table
from benchmarks.decode import DENSE_4, Recipe, gguf_files, medians, our_file
from benchmarks.servers import LLAMA_SERVER, serving
from tensorbit.data.spread import spread
from tensorbit.formats.container import Container
from tensorbit.runtime.engine import SequenceInput
from tensorbit.runtime.llama import CompiledEngine
from tensorbit.runtime.model import Model
from tensorbit.runtime.runner import Runner

REQUESTS = Path(__file__).with_name("requests.jsonl")
STEP_TOKENS = 1, 2, 3, 4, 6, 8
CONTEXT = 128  # tokens before a step that is timed
ROUNDS = 15
SERVER_ROUNDS = 5
DRAFT_RECIPE = Recipe("none", 5)
COLUMNS = "Plain", "From the text", "With the draft", "llama.cpp, plain", "llama.cpp, with the draft"


def _requests() -> list[tuple[str, str]]:
    """Return each one's kind and text."""
    return [tuple(json.loads(line).values()) for line in REQUESTS.read_text("utf-8").splitlines()]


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


def _our_speeds(models: Sequence[Model], request: str, tokens: int, temperature: float) -> list[float]:
    """The models take turns piece by piece, so that a slow moment of the machine hits them all."""
    streams = [model.stream(request, tokens, chat=True, temperature=temperature, seed=0) for model in models]
    for pieces in zip(*streams, strict=True):
        assert len(set(pieces)) == 1, f"guessing changed the answer to {request!r}"
    return [model.statistics.tokens_per_second for model in models]


def _their_speed(server: httpx2.Client, prompt: list[int], tokens: int, temperature: float) -> float:
    sampling = {"temperature": temperature, "seed": 0, "top_k": 0, "top_p": 1, "min_p": 0}
    reply = server.post("/completion", json={"prompt": prompt, "n_predict": tokens, **sampling})
    return float(reply.json()["timings"]["predicted_per_second"])


def _speeds(
    file: Path, draft: Path, peers: list[tuple[Any, ...]], options: argparse.Namespace
) -> Iterator[tuple[str, list[float]]]:
    """Yield each request's kind, and its speed in each column. `peers` are the commands of llama.cpp's servers."""
    models = [tensorbit.load(file, threads=options.threads, draft=one) for one in ("none", None, draft)]
    encode = partial(Runner(Container(file)).encode, chat=True)
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(*command))[0] for command in peers]

        def measure(request: str, tokens: int) -> list[float]:
            ours = _our_speeds(models, request, tokens, options.temperature)
            theirs = [_their_speed(server, encode(request), tokens, options.temperature) for server in servers]
            return ours + theirs

        measure("Hello", 16)  # warms up
        for kind, request in _requests()[:: options.every]:
            yield kind, measure(request, options.tokens)


def _rows(speeds: Iterator[tuple[str, list[float]]]) -> Iterator[list[str]]:
    groups = defaultdict(list)
    for kind, (plain, *others) in speeds:
        for group in (kind, "all"):
            groups[group].append([plain, *(speed / plain for speed in others)])
    for group in sorted(groups, key=lambda name: name == "all"):
        columns = zip(*groups[group], strict=True)
        yield [group, *(f"{statistics.geometric_mean(column):.2f} ({min(column):.2f})" for column in columns)]


def _client_speeds(server: httpx2.Client, clients: int, options: argparse.Namespace) -> list[float]:
    """Send some requests at once. Return tokens a second: as each client's geometric mean, and up to the last reply."""

    def ask(request: str) -> tuple[int, float]:
        chat = {"messages": [{"role": "user", "content": request}], "max_tokens": options.tokens}
        reply = server.post("/v1/chat/completions", json=chat | {"temperature": options.temperature, "seed": 0})
        return reply.json()["usage"]["completion_tokens"], time.perf_counter() - began

    requests = spread([request for _, request in _requests()], clients)
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens, seconds = np.transpose(list(pool.map(ask, requests)))
    return [statistics.geometric_mean(tokens / seconds), tokens.sum() / seconds.max()]


def _server_rows(file: Path, draft: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    command = BIN / "tensorbit", "serve", "--model", file, "--threads", options.threads
    with ExitStack() as stack:
        drafts = ("--draft", "none"), (), ("--draft", draft)
        servers = [stack.enter_context(serving(*command, *flags))[0] for flags in drafts]
        for clients in options.clients:
            timings = {server: partial(_client_speeds, server, clients, options) for server in servers}
            plain, *guessing = medians(timings, SERVER_ROUNDS).values()
            for index, label in enumerate(("each", "until the last reply")):
                gains = [f"{speeds[index] / plain[index]:.2f}" for speeds in guessing]
                yield [f"{clients}, {label}", f"{plain[index]:.0f}", *gains]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM_LARGE)
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--files", nargs=2, type=Path, help="our containers of both, in place of ones rounded to nearest"
    )
    parser.add_argument("--type", default="Q4_0", help="of llama.cpp's file of the model")
    parser.add_argument("--draft-type", default="Q4_0", help="and of its draft")
    parser.add_argument("--peer-flags", default="", help="for llama.cpp's server with the draft")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--every", type=int, default=1, help="take only every nth request")
    parser.add_argument("--clients", nargs="*", type=int, default=[4, 8, 16], help="at once, on our server")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    threads = options.threads
    source, draft_source = model_folder(options.model), model_folder(options.draft)
    file, draft = options.files or (our_file(source, DENSE_4, threads), our_file(draft_source, DRAFT_RECIPE, threads))
    gguf = gguf_files(source, [options.type])[options.type]
    draft_gguf = gguf_files(draft_source, [options.draft_type])[options.draft_type]
    plain_peer = LLAMA_SERVER, "--model", gguf, "--threads", threads, "--parallel", 1, "--ctx-size", 1024
    guessing_peer = *plain_peer, "--model-draft", draft_gguf, "--spec-type", "draft-simple", *options.peer_flags.split()

    print(f"{machine(threads)}. Plain is in tokens a second, and the other columns are multiples of it.")
    print("Each cell has the geometric mean, and the least of any request.")
    print_table(("Tokens in a step", *map(str, STEP_TOKENS)), [["Its time", *_step_costs(file, threads)]])
    print_table(("Requests", *COLUMNS), _rows(_speeds(file, draft, [plain_peer, guessing_peer], options)))
    if options.clients:
        print_table(("Clients", *COLUMNS[:3]), _server_rows(file, draft, options))


if __name__ == "__main__":
    main()
