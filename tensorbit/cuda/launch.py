"""The grid and the arguments of each CUDA kernel. Each function has its CPU twin's signature."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from tensorbit.cuda import kernels, products, rounding
from tensorbit.cuda.dispatch import launch as _launch
from tensorbit.cuda.kernels import ROW_THREADS, SWEEP_THREADS, THREADS
from tensorbit.dtypes import PACKABLE
from tensorbit.pattern import STRIP, Operand, Packed, Packing, ceil_div
from tensorbit.rounding_sweep import Chunk, Grid

MAX_GRID_Y = 65535
WARP = 32


def _thread_per_group(matrix: Tensor, m: int) -> tuple[int]:
    return (ceil_div(matrix.numel() // m, THREADS),)


def select(weights: Tensor, no_sign: int, n: int, m: int, out: Tensor) -> None:
    _launch(kernels.select(n, m), _thread_per_group(weights, m), THREADS, weights, no_sign, out)


def pack(weights: Tensor, no_sign: int, n: int, m: int, values: Tensor, positions: Tensor) -> None:
    tiles, groups = values.shape[:2]
    grid = tiles, ceil_div(groups, kernels.pack_groups(n, m))
    _launch(kernels.pack(n, m), grid, THREADS, weights, no_sign, len(weights), groups, values, positions)


def unpack(values: Tensor, positions: Tensor, n: int, m: int, out: Tensor) -> None:
    tiles, groups = values.shape[:2]
    grid = tiles, ceil_div(groups, ROW_THREADS)
    _launch(kernels.unpack(n, m), grid, THREADS, values, positions, len(out), groups, out)


def check(weights: Tensor, no_sign: int, infinity: int, n: int, m: int, counts: Tensor) -> None:
    _launch(kernels.check(n, m), _thread_per_group(weights, m), THREADS, weights, no_sign, infinity, counts.zero_())


def project(step: Tensor, target: Tensor, rescale: float, n: int, m: int, sparse: Tensor, dual: Tensor) -> None:
    _launch(kernels.project(n, m), _thread_per_group(step, m), THREADS, step, target, np.float32(rescale), sparse, dual)


def sweep(weights: Tensor, factor: Tensor, n: int, m: int, errors: Tensor) -> None:
    width = weights.shape[1]
    if width > SWEEP_THREADS:
        raise ValueError(f"a sweep takes at most {SWEEP_THREADS} columns at once")
    threads = ceil_div(width, WARP) * WARP
    _launch(kernels.sweep(n, m), (len(weights),), threads, weights, factor, width, errors)


def round_chunk(chunk: Chunk, grid: Grid) -> None:
    blocks = ceil_div(len(chunk.losses), rounding.ROUNDING_THREADS)
    _launch(rounding.round_chunk(), (blocks,), rounding.ROUNDING_THREADS, *chunk, *grid)


def _in_grids(inputs: Tensor, out: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Split the tokens into runs that fit one grid."""
    if inputs.shape[0] <= MAX_GRID_Y:  # splitting takes as long as a launch
        return [(inputs, out)]
    return zip(inputs.split(MAX_GRID_Y), out.split(MAX_GRID_Y), strict=True)


def multiply(inputs: Tensor, packed: Packed, out: Tensor) -> None:
    kernel = products.multiply(*packed.pattern, PACKABLE.index(packed.dtype))
    values = packed.values.view(torch.int32) if packed.pattern == (2, 4) else packed.values
    tiles, groups = values.shape[:2]
    for x, y in _in_grids(inputs, out):
        _launch(kernel, (tiles, x.shape[0]), THREADS, x, values, packed.positions, packed.rows, groups, y)


def _words(values: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """View both as int32. A kernel takes no empty array, so a dense matrix gives its values twice."""
    if positions is None or not len(positions):
        positions = values
    return values.view(torch.int32), positions.view(torch.int32)


def expand(
    values: Tensor, positions: Tensor, scales: Tensor, factors: Tensor, packing: Packing, first: int, out: Tensor
) -> None:
    steps = len(out) * len(factors) // STRIP * packing.steps
    arguments = *_words(values, positions), scales, factors, first, out.shape[1], out.zero_()
    _launch(products.expand(packing), (ceil_div(steps, THREADS),), THREADS, *arguments)


def multiply_integers(inputs: Tensor, matrix: Operand, out: Tensor) -> None:
    assert matrix.scales is not None and matrix.factors is not None
    kernel = products.multiply_integers(matrix.packing)
    tiles, strips = matrix.values.shape[:2]
    weights = *_words(matrix.values, matrix.positions), matrix.scales
    for x, y in _in_grids(inputs, out):
        tokens = x.shape[0]
        rounded = x.new_empty(tokens, strips * STRIP, dtype=torch.int8)
        input_scales = x.new_empty(tokens, strips)
        grid = (ceil_div(tokens * strips, THREADS),)
        _launch(products.round_inputs(), grid, THREADS, x, matrix.factors, matrix.columns, rounded, input_scales)
        _launch(kernel, (tiles, tokens), THREADS, rounded, input_scales, *weights, out.shape[1], strips, y)
