"""Dense products in 16-bit integers, which AVX2 multiplies twice as fast as floats.

Each stretch of a row is scaled to a length of `LENGTH` and rounded. By Cauchy-Schwarz, no sum then leaves 32 bits.
An operand is kept as [stretches, panels of 16 rows, pairs of columns, 16] words of two integers.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, kernel, routine
from tensorbit.cpu.simd import FLOATS, I16, I32, I64, INTS, LANES, Vector, address, floats, fma, load, splat, vector
from tensorbit.cpu.simd import emit_read as read
from tensorbit.cpu.simd import emit_shuffle as shuffle
from tensorbit.pattern import Array

STRETCH = 384  # columns at most, so that a panel of each operand fits the first cache
LENGTH = 32700.0
SHORTEST = 1e-15  # the length taken for a stretch whose squares underflow
ROUNDER = 1.5 * 2**23  # once this is added, a float's low bits are the nearest integer
TASK_ROWS, TASK_COLUMNS = 4, 12  # panels
LINE = 4 * LANES  # bytes
AHEAD = 12  # columns to prefetch, where each is in another page
Matrix = tuple[int, int, int, int, int]  # of floats: its address, rows and columns, and their strides in bytes


@simd.operation(vector, vector, vector)
def _paired(builder: Any, low: Any, high: Any) -> Any:
    """The low halves of two vectors' lanes, side by side."""
    a, b = (builder.bitcast(x, ir.VectorType(I16, 2 * LANES)) for x in (low, high))
    halves = [lane - lane % 2 + 2 * LANES * (lane % 2) for lane in range(2 * LANES)]
    return builder.bitcast(shuffle(builder, a, halves, b), FLOATS)


@simd.operation(vector, address, vector, vector)
def _dot_pairs(builder: Any, at: Any, pairs: Any, sums: Any) -> Any:
    """Add each lane's pair times the pair at `at`. LLVM finds the one instruction for this."""
    operands = simd.emit_splat(builder, read(builder, at, I32)), pairs
    narrow, wide = (ir.VectorType(kind, 2 * LANES) for kind in (I16, I32))
    both = builder.mul(*(builder.sext(builder.bitcast(x, narrow), wide) for x in operands))
    dots = builder.add(*(shuffle(builder, both, range(start, 2 * LANES, 2)) for start in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(sums, INTS), dots), FLOATS)


@simd.operation(vector, vector)
def _as_floats(builder: Any, sums: Any) -> Any:
    return builder.sitofp(builder.bitcast(sums, INTS), FLOATS)


@simd.operation(types.void, address, types.int64, address)
def _transpose(builder: Any, source: Any, stride: Any, target: Any) -> None:
    """8 by 8 floats, into lines of 16."""
    kind = ir.VectorType(simd.F32, 8)
    rows = [read(builder, builder.add(source, builder.mul(stride, I64(i))), kind) for i in range(8)]
    for bit in (1, 2, 4):
        lanes = [[(j & ~bit | side) + 8 * bool(j & bit) for j in range(8)] for side in (0, bit)]
        rows = [shuffle(builder, rows[i & ~bit], lanes[bool(i & bit)], rows[i | bit]) for i in range(8)]
    for i, row in enumerate(rows):
        builder.store(row, builder.inttoptr(builder.add(target, I64(i * LINE)), kind.as_pointer()), align=1)


@helper
def _gather(source: int, down: int, across: int, rows: int, columns: int, lines: int, count: int) -> None:
    """Fill `count` lines, each with one column of a panel, or with zeros past the matrix's edge."""
    done = 0
    if rows >= LANES and down == 4:
        done = columns
        for column in range(done):
            simd.prefetch(source + (column + AHEAD) * across)
            simd.store(lines + column * LINE, load(source + column * across))
    elif rows >= LANES and across == 4:
        done = columns - columns % 8
        for row in range(0, LANES, 8):
            for column in range(0, done, 8):
                simd.prefetch(source + (row + 8 + (column >> 3 & 7)) * down + 4 * column)
                _transpose(source + row * down + 4 * column, down, lines + column * LINE + 4 * row)
    for column in range(done, count):
        simd.store(lines + column * LINE, splat(0))
        for row in range(min(rows, LANES) if column < columns else 0):
            floats(lines + column * LINE)[row] = floats(source + row * down + column * across)[0]


@helper
def _round_panel(lines: int, pairs: int, words: int, scales: int) -> None:
    even = odd = splat(0)
    for pair in range(pairs):
        a, b = load(lines + 2 * pair * LINE), load(lines + (2 * pair + 1) * LINE)
        even, odd = fma(a, a, even), fma(b, b, odd)
    simd.store(scales, simd.add(even, odd))
    for row in range(LANES):
        floats(scales)[row] = (np.sqrt(floats(scales)[row]) + np.float32(SHORTEST)) / np.float32(LENGTH)
        floats(words)[row] = np.float32(1) / floats(scales)[row]
    factors, rounder = load(words), splat(ROUNDER)
    for pair in range(pairs):
        a, b = load(lines + 2 * pair * LINE), load(lines + (2 * pair + 1) * LINE)
        simd.store(words + pair * LINE, _paired(fma(a, factors, rounder), fma(b, factors, rounder)))


@helper
def _counter() -> Array:
    return np.zeros(1, np.int64)


@helper
def _take(counter: Array) -> int:
    """The next task. No thread owns a share, so a slow core holds up no other."""
    at = np.int64(counter.ctypes.data)
    task = simd.atomic_read(at)
    while not simd.claim(at, task):
        task = simd.atomic_read(at)
    return task


@helper
def _panel(array: Array, stretch: int, panel: int) -> int:
    return np.int64(array.ctypes.data) + stretch * array.strides[0] + panel * array.strides[1]


@routine
def _round_some(matrix: Matrix, words: Array, scales: Array, scratch: Array, counter: Array) -> None:
    (start, rows, columns, down, across), (stretches, panels, pairs, _) = matrix, words.shape
    lines = np.int64(scratch.ctypes.data)
    while True:
        first = _take(counter) * TASK_ROWS
        if first >= stretches * panels:
            break
        for index in range(first, min(first + TASK_ROWS, stretches * panels)):
            # Neighbours in memory come one after the other.
            stretch, panel = divmod(index, panels) if down == 4 else (index % stretches, index // stretches)
            row, column = panel * LANES, stretch * 2 * pairs
            width = max(0, min(2 * pairs, columns - column))
            _gather(start + row * down + column * across, down, across, rows - row, width, lines, 2 * pairs)
            _round_panel(lines, pairs, _panel(words, stretch, panel), _panel(scales, stretch, panel))


@kernel(parallel=True)
def round_rows(matrix: Matrix, words: Array, scales: Array, scratch: Array) -> None:
    """`scratch` has a row of `STRETCH` lines for each thread."""
    counter = _counter()
    for thread in prange(len(scratch)):
        _round_some(matrix, words, scales, scratch[thread], counter)


@helper
def _emit(at: int, sums: Vector, scale: float, scales: Vector, onto: bool) -> None:
    simd.store(at, fma(simd.multiply(_as_floats(sums), splat(scale)), scales, load(at) if onto else splat(0)))


@helper
def _rows(
    count: int, left: int, right: int, pairs: int, own: int, scales: Vector, out: int, stride: int, onto: bool
) -> None:
    """5 or 6 rows of a panel against a whole one: as many sums as AVX2 has registers for."""
    a = b = c = d = e = f = splat(0)
    for row in range(count):
        simd.prefetch(out + row * stride)
    for pair in range(pairs):
        at, line = left + pair * LINE, load(right + pair * LINE)
        a, b, c = _dot_pairs(at, line, a), _dot_pairs(at + 4, line, b), _dot_pairs(at + 8, line, c)
        d, e = _dot_pairs(at + 12, line, d), _dot_pairs(at + 16, line, e)
        if count == 6:
            f = _dot_pairs(at + 20, line, f)
    sums = a, b, c, d, e, f
    for row in range(count):
        _emit(out + row * stride, sums[row], floats(own)[row], scales, onto)


@routine
def _multiply_some(left: Array, own: Array, right: Array, other: Array, out: Array, counter: Array) -> None:
    (stretches, rows, pairs, _), columns, stride = left.shape, right.shape[1], out.strides[0]
    down, across = (rows + TASK_ROWS - 1) // TASK_ROWS, (columns + TASK_COLUMNS - 1) // TASK_COLUMNS
    while True:
        task = _take(counter)
        if task >= down * across:
            break
        top, first = task % down * TASK_ROWS, task // down * TASK_COLUMNS
        for stretch in range(stretches):
            for row in range(top, min(top + TASK_ROWS, rows)):
                a, scale, onto = _panel(left, stretch, row), _panel(own, stretch, row), stretch > 0
                for column in range(first, min(first + TASK_COLUMNS, columns)):
                    b, scales = _panel(right, stretch, column), load(_panel(other, stretch, column))
                    at = _panel(out, row * LANES, column * LANES)
                    _rows(6, a, b, pairs, scale, scales, at, stride, onto)
                    for i in range(6, LANES, 5):
                        _rows(5, a + 4 * i, b, pairs, scale + 4 * i, scales, at + i * stride, stride, onto)


@kernel(parallel=True)
def multiply(left: Array, own: Array, right: Array, other: Array, out: Array, threads: int) -> None:
    """out = left @ right.T, in whole panels, each with its scales. The threads change the order of no sum."""
    counter = _counter()
    for _ in prange(threads):
        _multiply_some(left, own, right, other, out, counter)
