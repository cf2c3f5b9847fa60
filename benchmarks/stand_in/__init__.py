"""The production launch code and numba's real dispatcher, compiler and linker, on a driver that runs nothing."""

import ctypes
import subprocess
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tensorbit import kernels
from tensorbit.pattern import Operand, Pattern
from tensorbit.rounding_sweep import Chunk, Grid

PATTERN, CARD = Pattern(2, 4), torch.device("cuda", 0)
STREAM = SimpleNamespace(cuda_stream=0x5000)


def build(folder: Path) -> dict[str, str]:
    """Returns the environment of a process that is to use it."""
    source, compiler = Path(__file__).with_name("driver.c"), sysconfig.get_config_var("CC").split()[0]
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", source], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder)}


class OnCard(torch.Tensor):
    """Host memory that claims to be on the card. Only what makes new tensors is overridden, so it is as quick."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, device = True, CARD

    def view(self, *shape: Any) -> "OnCard":
        return super().view(*shape).as_subclass(OnCard)

    def new_empty(self, *shape: Any, **options: Any) -> "OnCard":
        return super().new_empty(*shape, **options).as_subclass(OnCard)


def connect() -> ctypes.CDLL:
    torch.cuda.current_stream = lambda _: STREAM
    return ctypes.CDLL("libcuda.so.1")


def every_kernel() -> dict[str, Callable[[], Any]]:
    """A call of each, through the package's one dispatch point."""

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> OnCard:
        return torch.zeros(shape, dtype=dtype).as_subclass(OnCard)

    weights, floats, x = empty(32, 128, dtype=torch.bfloat16), [empty(32, 128) for _ in range(4)], empty(1, 128)
    packed, factor = kernels.pack(weights, PATTERN, "bf16"), empty(128, 128)
    calls: dict[str, Callable[[], Any]] = {
        "select": lambda: kernels.select(weights, PATTERN),
        "pack": lambda: kernels.pack(weights, PATTERN, "bf16"),
        "unpack": lambda: kernels.unpack(packed),
        "check": lambda: kernels.check(weights, PATTERN, "bf16"),
        "project": lambda: kernels.project(*floats[:2], 0.5, PATTERN, *floats[2:]),
        "sweep": lambda: kernels.sweep(floats[0], factor, PATTERN),
        "round_chunk": lambda: kernels.round_chunk(Chunk(*(empty(32) for _ in Chunk._fields)), Grid(32, 63, 1, 1)),
        "multiply": lambda: kernels.multiply(x, packed),
    }
    for bits, pattern in ((4, PATTERN), (8, None)):
        values = empty(2, 2, bits * (1 if pattern else 2), 16, 4, dtype=torch.int8)
        positions = empty(2, 2, 2, 16, 4, dtype=torch.uint8) if pattern else None
        scales = empty(2, 2, 16, dtype=torch.int16), empty(128, dtype=torch.int16)
        matrix = Operand(128, "bf16", values, pattern, positions, bits, *scales)
        calls[f"expand, {bits} bits"] = lambda matrix=matrix: kernels.expand(matrix, 0, 32)
        calls[f"multiply, {bits} bits"] = lambda matrix=matrix: kernels.multiply_integers(x, matrix, 32)
    return calls
