"""The timings that need torch or the kernels: timings.py FUNCTION THREADS ARGUMENT..."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.cpu import program, simd
from tensorbit.cpu.jit import kernel
from tensorbit.formats.arrays import load_array
from tensorbit.formats.opening import open_runnable
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner


def _seconds(work: Callable[[], Any], rounds: int) -> float:
    """The median, after one round to warm up."""
    work()
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def speed(threads: int, file: str, prompt: str, tokens: str) -> list[float]:
    """Tokens a second, of the prompt and then of greedy decoding, without guesses."""
    model = Runner(open_runnable(Path(file)), threads=threads, guess=False)
    model.complete(Generation(range(16), 2, model.engine.context))  # warms up
    model.complete(Generation(range(1000, 1000 + int(prompt)), int(tokens) + 1, model.engine.context))
    return [int(prompt) / model.statistics.prompt_seconds, model.statistics.tokens_per_second]


def rounding(threads: int, file: str, text: str, count: str) -> float:
    """Perplexity through the runtime, which rounds its inputs, on the windows that perplexity.py takes."""
    model = Runner(open_runnable(Path(file)), threads=threads)
    total = 0.0
    tokens = model.vocabulary.encode(Path(text).read_text("utf-8"), special=False)
    for start in np.linspace(0, len(tokens) // 512 - 1, int(count)).astype(int) * 512:
        window = Generation(tokens[start : start + 512], 0, model.engine.context, scored=1)
        total -= sum(score.logprob for score in model.complete(window).scores)
    return float(np.exp(total / (511 * int(count))))


def forward(threads: int, source: str, windows_file: str) -> float:
    """Seconds for transformers, in fp32, to give the logits of all the windows."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    dense = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    began = time.perf_counter()
    with torch.inference_mode():
        for batch in torch.from_numpy(load_array(Path(windows_file))).split(4):
            dense(batch, use_cache=False)
    return time.perf_counter() - began


@kernel()
def _read(at: int, size: int) -> float:
    first = second = simd.splat(0)
    for place in range(at, at + size, 128):
        simd.prefetch(place + 2048)
        simd.prefetch(place + 2112)
        first, second = simd.add(first, simd.load(place)), simd.add(second, simd.load(place + 64))
    return simd.total(simd.add(first, second))


def bandwidth(threads: int) -> float:
    """Bytes a second, of reading a gigabyte and doing nothing else."""
    floats = np.ones((threads, (1 << 28) // threads), np.float32)

    def read_share(share: np.ndarray) -> float:
        return _read(program.address(share), share.nbytes)

    with ThreadPoolExecutor(threads) as pool:
        return floats.nbytes / _seconds(lambda: list(pool.map(read_share, floats)), 9)


if __name__ == "__main__":
    timing: Any = {"speed": speed, "rounding": rounding, "forward": forward, "bandwidth": bandwidth}[sys.argv[1]]
    print(json.dumps(timing(int(sys.argv[2]), *sys.argv[3:])))
