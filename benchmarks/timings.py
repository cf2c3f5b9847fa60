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

import tensorbit
from tensorbit import kernels
from tensorbit.cpu import program, simd
from tensorbit.cpu.jit import kernel
from tensorbit.formats.arrays import load_array
from tensorbit.pattern import Pattern
from tensorbit.runtime.sampler import Sampling


def _seconds(work: Callable[[], Any], rounds: int) -> float:
    """The median, after one round to warm up."""
    work()
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def decode(threads: int, file: str, prompt: str, tokens: str) -> float:
    model = tensorbit.load(file, threads=threads)
    list(model._tokens(list(range(1000, 1000 + int(prompt))), int(tokens) + 1, Sampling(0.0), None, set()))
    return model.statistics.tokens_per_second


def prompt(threads: int, file: str, source: str, length: str) -> list[float]:
    """Tokens a second: ours, and those of transformers in fp32 with logits for the last token only."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    ids, engine = list(range(1000, 1000 + int(length))), tensorbit.load(file, threads=threads)._engine
    dense = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ours = _seconds(lambda: (engine.start(len(ids)), engine.feed(ids)), 3)
    with torch.inference_mode():
        theirs = _seconds(lambda: dense(torch.tensor([ids]), logits_to_keep=1), 3)
    return [len(ids) / ours, len(ids) / theirs]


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
    a = b = simd.splat(0)
    for place in range(at, at + size, 128):
        simd.prefetch(place + 2048)
        simd.prefetch(place + 2112)
        a, b = simd.add(a, simd.load(place)), simd.add(b, simd.load(place + 64))
    return simd.total(simd.add(a, b))


def product(threads: int) -> dict[str, float]:
    """One 14336 x 4096 product, taking turns over matrices that no cache can hold together."""
    import torch

    torch.set_num_threads(threads)
    dense = [torch.randn(14336, 4096).bfloat16() for _ in range(12)]
    packed = [kernels.pack(matrix.view(torch.int16).numpy(), Pattern(2, 4), "bf16") for matrix in dense]
    x, floats = torch.randn(1, 4096), np.ones((threads, (1 << 28) // threads), np.float32)
    half, size = x.bfloat16(), packed[0].values.nbytes + packed[0].positions.nbytes
    with ThreadPoolExecutor(threads) as pool:
        reading = _seconds(lambda: list(pool.map(lambda x: _read(program.address(x), x.nbytes), floats)), 15)
    ours = _seconds(lambda: [kernels.multiply(x, matrix, threads) for matrix in packed], 15) / len(packed)
    theirs = _seconds(lambda: [torch.nn.functional.linear(half, matrix) for matrix in dense], 15) / len(dense)
    return {"ours": ours, "torch": theirs, "rate": size / ours, "bandwidth": floats.nbytes / reading}


if __name__ == "__main__":
    timing: Any = {"decode": decode, "prompt": prompt, "forward": forward, "product": product}[sys.argv[1]]
    print(json.dumps(timing(int(sys.argv[2]), *sys.argv[3:])))
