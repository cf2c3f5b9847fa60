"""The rounding sweep of rounding_sweep.py, with a thread for each row. Neighbouring rows lie side by side in memory."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from tensorbit.cuda.kernels import device
from tensorbit.pattern import Array
from tensorbit.rounding_sweep import CHUNK, LARGEST_GROUP, Chunk, Grid, Lanes, make_sweep

ROUNDING_THREADS = 32  # one warp, so that even a matrix of few rows spreads over the multiprocessors
ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits
ALREADY_WHOLE = np.float32(2**22)


@device
def _read(values: Array, index: int) -> float:
    return values[index]


@device
def _write(values: Array, index: int, value: float) -> None:
    values[index] = value


@device
def _splat(value: float) -> float:
    return np.float32(value)


@device
def _if_less(a: float, b: float, then: float, otherwise: float) -> float:
    return then if a < b else otherwise


@device
def _nearest_integer(value: float) -> float:
    return np.float32(value + ROUNDER) - ROUNDER if abs(value) < ALREADY_WHOLE else value


@device
def _nearest_bf16(value: float) -> float:
    raised = np.float32(value).view(np.int32) + 0x8000
    return np.int32(raised & -0x10000).view(np.float32)


_sweep = make_sweep(Lanes(1, device, _read, _write, _splat, _if_less, _nearest_integer, _nearest_bf16))


@cache
def round_chunk() -> Any:
    @cuda.jit
    def kernel(
        values: Array,
        kept: Array,
        feedback: Array,
        importance: Array,
        steps: Array,
        levels: Array,
        trials: Array,
        scales: Array,
        offsets: Array,
        losses: Array,
        group_size: int,
        largest_multiple: int,
        positive: int,
        has_offsets: int,
    ) -> None:
        """A launch takes only arrays and numbers, so the fields of a Chunk and a Grid arrive one by one."""
        current = cuda.local.array(CHUNK, np.float32)
        wanted = cuda.local.array(LARGEST_GROUP, np.float32)
        row = np.int64(cuda.blockIdx.x) * ROUNDING_THREADS + cuda.threadIdx.x
        if row < len(losses):
            chunk = Chunk(values, kept, feedback, importance, steps, levels, trials, scales, offsets, losses)
            _sweep(chunk, Grid(group_size, largest_multiple, positive, has_offsets), row, current, wanted)

    return kernel
