"""`tensorbit serve` beside tb-run and llama.cpp's server, and under a long run of mixed requests."""

import argparse
import random
import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import psutil

import tensorbit
from benchmarks.common import BIN, machine, model_folder, print_table
from benchmarks.decode import SPARSE_4, gguf_files, medians, our_file
from benchmarks.servers import LLAMA_SERVER, serving

CLIENTS = 8
TOKENS = 128
TOPICS = "rivers", "bread", "the moon", "chess", "bees", "trains", "glass", "winter"
PLAIN = "--draft", "none"  # as llama.cpp's server decodes
GREEDY = {"temperature": 0, "ignore_eos": True}
SCENE = {
    "properties": {
        "title": {"type": "string", "maxLength": 40},
        "page": {"type": "integer"},
        "text": {"type": "string"},
    },
    "required": ["title", "page", "text"],
    "type": "object",
}
SCHEMA = {"type": "array", "items": SCENE, "minItems": 50}


def _prompt(topic: str) -> str:
    """Return a prompt that opens with a new number, so that no server has it cached."""
    return f"{random.randrange(1000)}. Write a long story about {topic}, for a child."


def _throughput(client: httpx2.Client, clients: int) -> float:
    """Measure streamed tokens a second, from the first request to the last reply."""

    def ask(topic: str) -> None:
        body = {"prompt": _prompt(topic), "max_tokens": TOKENS, "stream": True, **GREEDY}
        reply = client.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}})
        assert re.search(f'"completion_tokens": ?{TOKENS}', reply.text), reply.text[-300:]

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, TOPICS[:clients]))
    return clients * TOKENS / (time.perf_counter() - began)


def _decoding(client: httpx2.Client, constrained: bool) -> float:
    """Measure one client's tokens a second, with or without a schema that no answer of this length can finish."""
    body = {"prompt": _prompt("tea, as JSON"), "max_tokens": TOKENS, **GREEDY}
    if constrained:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    began = time.perf_counter()
    usage = client.post("/v1/completions", json=body).json()["usage"]
    return usage["completion_tokens"] / (time.perf_counter() - began)


def _tb_run(file: Path, threads: int) -> float:
    """Return the speed that tb-run reports, which leaves out its prompt's time."""
    flags = "--threads", threads, "--max-tokens", TOKENS, "--temperature=0", "--ignore-eos", "--prompt", _prompt("tea")
    flags += PLAIN
    done = subprocess.run([BIN / "tb-run", "--model", file, *map(str, flags)], capture_output=True, text=True)
    return float(re.findall(r"at ([\d.]+) tokens/s", done.stderr)[0])


def _endurance(client: httpx2.Client, process: psutil.Process, file: Path, count: int) -> Iterator[tuple[str, Any]]:
    """Send a mix of good, bad and abandoned requests, and yield the server's memory and the outcomes."""
    model = tensorbit.load(file)
    prompts = [f"{'Listen well. ' * repeats}Tell of {topic}" for topic in TOPICS for repeats in (0, 9)]
    right = {prompt: model.generate(prompt, 4, **GREEDY) for prompt in prompts}

    def ask(seed: int) -> str:
        draw = random.Random(seed)
        body = {"prompt": draw.choice(prompts), "max_tokens": 4, **GREEDY}
        kind = draw.random()
        if kind < 0.2:
            bad = draw.choice([{"tools": [{}]}, {"top_p": 7}, {"prompt": "a " * 9000}, {"prompt": "a" * (1 << 20)}])
            return "Refused" if client.post("/v1/completions", json=body | bad).is_client_error else "Wrong"
        if kind < 0.35:
            with client.stream("POST", "/v1/completions", json=body | {"stream": True, "max_tokens": 999}) as reply:
                next(reply.iter_bytes())
            return "Dropped"
        text = client.post("/v1/completions", json=body).json()["choices"][0]["text"]
        return "Right" if text == right[body["prompt"]] else "Wrong"

    outcomes = Counter({"Wrong": 0})
    with ThreadPoolExecutor(CLIENTS) as pool:
        for start, stop in ((0, count // 10), (count // 10, count // 2), (count // 2, count)):
            outcomes.update(pool.map(ask, range(start, stop)))
            yield f"MB after {stop} requests", process.memory_info().rss // 10**6
    yield from outcomes.items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--type", default="Q4_0", help="of llama.cpp's file")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    source = model_folder(options.model)
    threads = options.threads
    file = our_file(source, SPARSE_4, threads)
    gguf = gguf_files(source, [options.type])[options.type]
    print(f"{source.name}; {machine(threads)}")
    with serving(BIN / "tensorbit", "serve", "--model", file, "--threads", threads, *PLAIN) as (server, process):
        with serving(LLAMA_SERVER, "-m", gguf, "-t", threads, "-np", CLIENTS, "-c", 256 * CLIENTS) as (llama_cpp, _):
            timings = {"tb-run": partial(_tb_run, file, threads)}
            for name, client in (("Tensorbit", server), ("llama.cpp", llama_cpp)):
                timings |= {f"{name}, {count}": partial(_throughput, client, count) for count in (1, CLIENTS)}
            timings["Tensorbit, 1, not streamed"] = partial(_decoding, server, constrained=False)
            timings["Tensorbit, 1, with a schema"] = partial(_decoding, server, constrained=True)
            speeds = medians(timings, options.rounds)
            print_table(("Clients", "Tokens/s"), [(name, f"{speed:.0f}") for name, speed in speeds.items()])
        if options.requests:
            print_table(("Mixed requests", ""), _endurance(server, process, file, options.requests))


if __name__ == "__main__":
    main()
