"""Compile every kernel to machine code, with no GPU, and print ptxas' report of each as JSON."""

import json
import re
import subprocess
import sys
import sysconfig
import tempfile
from itertools import product
from pathlib import Path
from types import SimpleNamespace

from numba import cuda, float32, int8, int16, int32, int64

from tensorbit.cuda import kernels, products, rounding
from tensorbit.pattern import Packing

PATTERNS = [(2, 4), (8, 16), (31, 32)]
PACKINGS = [
    *(Packing(bits, (), 64, sparse) for bits, sparse in product((4, 8), (True, False))),
    Packing(6, (), 64, sparse=False),
    Packing(3, tuple(range(-100, 100, 25)), 64, sparse=True),
    Packing(5, tuple(range(-128, 128, 8)), 32, sparse=False),
]


def signatures(n, m):
    floats, words = float32[::1], int32[::1]
    yield "project", kernels.project(n, m), (floats, floats, float32, floats, floats)
    yield "sweep", kernels.sweep(n, m), (floats, floats, int64, floats)
    for stored in (int16[::1], words):
        yield "select", kernels.select(n, m), (stored, int64, stored)
        yield "pack", kernels.pack(n, m), (stored, int64, int64, int64, stored, words)
        yield "unpack", kernels.unpack(n, m), (stored, words, int64, int64, stored)
        yield "check", kernels.check(n, m), (stored, int64, int64, int64[::1])
    for kind in (products.BF16, products.FP16, products.FP32):
        stored = words if (n, m) == (2, 4) or kind == products.FP32 else int16[::1]
        yield "multiply", products.multiply(n, m, kind), (floats, stored, words, int64, int64, floats)


def integer_signatures(packing):
    floats, words, halves = float32[::1], int32[::1], int16[::1]
    yield "expand", products.expand(packing), (words, words, halves, halves, int64, int64, floats)
    arguments = int8[::1], floats, words, words, halves, int64, int64, floats
    yield "multiply_integers", products.multiply_integers(packing), arguments


def every_kernel():
    yield "round_chunk", rounding.round_chunk(), (*[float32[::1]] * 10, *[int64] * 4)
    yield "round_inputs", products.round_inputs(), (float32[::1], int16[::1], int64, int8[::1], float32[::1])
    for pattern in PATTERNS:
        for name, kernel, signature in signatures(*pattern):
            yield f"{name} {pattern}", kernel, signature
    for packing in PACKINGS:
        for name, kernel, signature in integer_signatures(packing):
            yield f"{name} {packing}", kernel, signature


def assemble(ptx, architecture):
    ptxas = next(Path(sysconfig.get_path("purelib"), "nvidia").rglob("ptxas"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, "-v", f"-arch=sm_{architecture}", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def main():
    sys.modules["numba.cuda.dispatcher"].get_current_device = lambda: SimpleNamespace(compute_capability=(8, 0))
    reports = []
    for name, kernel, signature in every_kernel():
        ptx, _ = cuda.compile_ptx(kernel.py_func, signature, cc=(8, 0))
        for architecture in (80, 90):
            spills = re.findall(r"(\d+) bytes spill", assemble(ptx, architecture))
            reports.append({"kernel": f"{name} sm_{architecture}", "spills": list(map(int, spills))})
    print(json.dumps(reports))


if __name__ == "__main__":
    main()
