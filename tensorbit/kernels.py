"""The one dispatch point: each function runs the CPU or the CUDA kernel, by where its arrays live.

Arrays are contiguous numpy arrays or torch tensors, and reach the kernels without a copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorbit.devices import simulating
from tensorbit.dtypes import DTYPES, bits, to_torch
from tensorbit.pattern import Array, Operand, Packed, Pattern
from tensorbit.rounding_sweep import Chunk, Grid


def _on_cuda(array: Array) -> bool:
    return not isinstance(array, np.ndarray) and (array.is_cuda or simulating())


def _run(name: str, *arguments: Any) -> None:
    """Call the function of this name in cuda/launch.py, or its twin in cpu/sparsity.py."""
    if _on_cuda(arguments[0]):
        from tensorbit.cuda import launch

        getattr(launch, name)(*arguments)
    else:
        from tensorbit.cpu import sparsity

        getattr(sparsity, name)(*(item.numpy() if hasattr(item, "numpy") else item for item in arguments))


def _empty(like: Array, shape: tuple[int, ...], dtype: str) -> Array:
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype)
    import torch

    return like.new_empty(shape, dtype=getattr(torch, dtype))


def _int_type(array: Array) -> str:
    """The name of the integer type that is as wide as an array's."""
    return f"int{8 * array.itemsize}"


def _no_sign(array: Array) -> int:
    """The mask that clears a value's sign bit."""
    return (1 << (8 * array.itemsize - 1)) - 1


def select(weights: Array, pattern: Pattern) -> Array:
    """A copy of `weights` with all but the N largest magnitudes of each group zeroed. Ties keep the earlier."""
    out = _empty(weights, weights.shape, _int_type(weights))
    _run("select", bits(weights), _no_sign(weights), *pattern, out)
    return out.view(weights.dtype)


def choose_mask(scores: Array, pattern: Pattern) -> Array:
    """True for exactly N of each group: the largest magnitudes, and the earlier of a tie, even among zeros."""
    if scores.itemsize == 1:  # a mask that is to be filled up
        scores = scores.astype(np.int16)
    ranks = (bits(scores) & _no_sign(scores)) + 1  # never 0, so only what `select` drops is
    return select(ranks, pattern) != 0


def pack(weights: Array, pattern: Pattern, dtype: str) -> Packed:
    """Store what `select` keeps. This loses nothing of a matrix that is already N:M."""
    values = _empty(weights, pattern.values_shape(*weights.shape), _int_type(weights))
    positions = _empty(weights, pattern.positions_shape(*weights.shape), "int32")
    _run("pack", bits(weights), _no_sign(weights), *pattern, values, positions)
    return Packed(values, positions, len(weights), pattern, dtype)


def unpack(packed: Packed) -> Array:
    """The bits of the whole [rows, columns] matrix."""
    out = _empty(packed.values, (packed.rows, packed.columns), _int_type(packed.values))
    _run("unpack", packed.values, packed.positions, *packed.pattern, out)
    return out


def check(weights: Array, pattern: Pattern | None, dtype: str) -> tuple[int, int]:
    """Count the groups with more than N non-zeros, and the values that are not finite."""
    counts = _empty(weights, (2,), "int64")
    n, m = pattern or (1, 1)  # no group of one is crowded
    _run("check", bits(weights), _no_sign(weights), DTYPES[dtype].infinity, n, m, counts)
    return int(counts[0]), int(counts[1])


def project(step: Array, target: Array, rescale: float, pattern: Pattern, sparse: Array, dual: Array) -> None:
    """The element-wise part of an ADMM step, in place, in fp32.

    With v = target + step + dual:  sparse = select(v),  dual = (v - sparse) * rescale,
    and step = sparse - dual - target, ready for the next product.
    """
    _run("project", step, target, rescale, *pattern, sparse, dual)


def sweep(weights: Array, factor: Array, pattern: Pattern) -> Array:
    """Prune a block of columns left to right by OBS, in place. Returns each column's scaled error.

    `factor` is this block of the upper Cholesky factor of the inverse Hessian.
    """
    errors = _empty(weights, weights.shape, "float32")
    _run("sweep", weights, factor, *pattern, errors)
    return errors


def round_chunk(chunk: Chunk, grid: Grid, threads: int = 1) -> None:
    """Round some columns in turn by GPTQ, in place. Each group first takes its best storable scale and offset.

    values      [columns, rows]: what the weights should be, given all earlier errors. They become their levels.
    kept        [columns, rows]: 0 where a weight is pruned, and 1 elsewhere. One number stands for no mask.
    feedback    [columns, columns]: row k, times column k's error, is taken from the later columns. Or one number.
    importance  [columns]: of each column's squared error.
    steps       [2, rows]: of which the scales, and the offsets, are whole multiples.
    levels      The format's, rising.
    trials      By how many levels a group's extreme values may reach past the last ones.
    scales      [groups, rows], which is written. So is `offsets`.
    losses      [rows]: each row's weighted squared error is added to it.
    """
    if _on_cuda(chunk.values):
        from tensorbit.cuda import launch

        launch.round_chunk(chunk, grid)
    else:
        from tensorbit.cpu import rounding

        rounding.round_chunk(Chunk(*(np.asarray(array).reshape(-1) for array in chunk)), grid, threads)


def multiply(inputs: Array, packed: Packed, threads: int = 1) -> Array:
    """fp32 `inputs` [tokens, columns] times the packed matrix's transpose, without expanding it."""
    out = _empty(inputs, (len(inputs), packed.rows), "float32")
    if _on_cuda(inputs):
        from tensorbit.cuda import launch

        launch.multiply(inputs, packed, out)
    else:
        from tensorbit.cpu import program

        program.multiply(np.asarray(inputs), packed.operand(), np.asarray(out), threads)
    return out


def product(packed: Packed, threads: int) -> Callable[[Array], Array]:
    """A function that does what `multiply` does, on a GPU's sparse tensor cores if they are faster."""
    plain = partial(multiply, packed=packed, threads=threads)
    on_gpu = getattr(packed.values, "is_cuda", False)
    if not on_gpu or packed.pattern != (2, 4) or packed.dtype == "fp32":
        return plain
    from tensorbit.cuda.tensor_cores import Choice

    return Choice(plain, lambda: to_torch(unpack(packed), packed.dtype))


def concatenate(parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    import torch

    return torch.cat(parts)


def expand(matrix: Operand, first: int, count: int) -> Array:
    """Give `count` rows of a matrix of integers in fp32, from the row `first`."""
    out = _empty(matrix.values, (count, matrix.columns), "float32")
    positions = matrix.positions
    if positions is None:  # a compiled kernel needs an array
        positions = _empty(matrix.values, (0, 0, 0, 0, 0), "uint8")
    _run("expand", matrix.values, positions, matrix.scales, matrix.factors, matrix.packing, first, out)
    return out


def multiply_integers(inputs: Array, matrix: Operand, rows: int, threads: int = 1) -> Array:
    """As `multiply`. The inputs take the columns' factors, and each strip is then rounded to 8 bits."""
    out = _empty(inputs, (len(inputs), rows), "float32")
    if _on_cuda(inputs):
        from tensorbit.cuda import launch

        launch.multiply_integers(inputs, matrix, out)
    else:
        from tensorbit.cpu import program

        program.multiply(np.asarray(inputs), matrix, np.asarray(out), threads)
    return out
