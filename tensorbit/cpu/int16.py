"""Dense products in 16-bit integers, which AVX2 multiplies twice as fast as floats.

Each stretch of a row is scaled to a length of `LENGTH` and rounded. By Cauchy-Schwarz, no sum then leaves 32 bits.
An operand is kept as [stretches, panels of 16 rows, pairs of columns, 16] words of two integers.
"""

import numpy as np
from llvmlite import ir
from numba import prange, types

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, kernel, routine
from tensorbit.cpu.simd import (
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    LINE,
    ROUNDER,
    Vector,
    address,
    emit_read,
    emit_shuffle,
    floats,
    fma,
    load,
    splat,
    vector,
)
from tensorbit.pattern import Array

STRETCH = 384  # columns at most, so that a panel of each operand fits the first cache
LENGTH = 32700.0
SHORTEST = 1e-15  # the length taken for a stretch whose squares underflow
TASK_ROWS = 4  # panels of the left operand in one task
TASK_COLUMNS = 12  # and of the right
AHEAD = 12  # columns to prefetch, where each is in another page
Matrix = tuple[int, int, int, int, int]  # of floats: its address, rows and columns, and their strides in bytes


@simd.operation(vector, vector, vector)
def _paired(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """The low halves of two vectors' lanes, side by side."""
    first, second = (builder.bitcast(x, ir.VectorType(I16, 2 * LANES)) for x in (first, second))
    low_halves = [index for lane in range(LANES) for index in (2 * lane, 2 * (LANES + lane))]
    return builder.bitcast(emit_shuffle(builder, first, low_halves, second), FLOATS)


@simd.operation(vector, address, vector, vector)
def _dot_pairs(builder: ir.IRBuilder, at: ir.Value, pairs: ir.Value, sums: ir.Value) -> ir.Value:
    """Add each lane's pair times the pair at `at`. LLVM finds the one instruction for this."""
    operands = simd.emit_splat(builder, emit_read(builder, at, I32)), pairs
    narrow, wide = (ir.VectorType(kind, 2 * LANES) for kind in (I16, I32))
    both = builder.mul(*(builder.sext(builder.bitcast(x, narrow), wide) for x in operands))
    dots = builder.add(*(emit_shuffle(builder, both, range(start, 2 * LANES, 2)) for start in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(sums, INTS), dots), FLOATS)


@simd.operation(vector, vector)
def _as_floats(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    return builder.sitofp(builder.bitcast(sums, INTS), FLOATS)


@simd.operation(types.void, address, types.int64, address)
def _transpose(builder: ir.IRBuilder, source: ir.Value, stride: ir.Value, target: ir.Value) -> None:
    """Transpose 8 by 8 floats, into lines of 16."""
    kind = ir.VectorType(simd.F32, 8)
    rows = [emit_read(builder, builder.add(source, builder.mul(stride, I64(i))), kind) for i in range(8)]
    for bit in (1, 2, 4):  # each round swaps one bit of the row's number with that of the column's
        swapped = []
        for row in range(8):
            columns = [(column & ~bit) | (row & bit) for column in range(8)]
            lanes = [lane + 8 if column & bit else lane for column, lane in enumerate(columns)]
            swapped.append(emit_shuffle(builder, rows[row & ~bit], lanes, rows[row | bit]))
        rows = swapped
    for i, line in enumerate(rows):
        simd.emit_write(builder, builder.add(target, I64(i * LINE)), line)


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
        if column >= columns:
            continue
        for row in range(min(rows, LANES)):
            floats(lines + column * LINE)[row] = floats(source + row * down + column * across)[0]


@helper
def _round_panel(lines: int, pairs: int, words: int, scales: int) -> None:
    """Find each row's scale from its length, and round its lines into words."""
    even = odd = splat(0)
    for pair in range(pairs):
        first, second = load(lines + 2 * pair * LINE), load(lines + (2 * pair + 1) * LINE)
        even, odd = fma(first, first, even), fma(second, second, odd)
    simd.store(scales, simd.add(even, odd))
    for row in range(LANES):
        floats(scales)[row] = (np.sqrt(floats(scales)[row]) + np.float32(SHORTEST)) / np.float32(LENGTH)
        floats(words)[row] = np.float32(1) / floats(scales)[row]
    gains = load(words)  # which served as scratch
    rounder = splat(ROUNDER)
    for pair in range(pairs):
        first, second = load(lines + 2 * pair * LINE), load(lines + (2 * pair + 1) * LINE)
        simd.store(words + pair * LINE, _paired(fma(first, gains, rounder), fma(second, gains, rounder)))


@helper
def _counter() -> Array:
    return np.zeros(1, np.int64)


@helper
def _next_task(counter: Array) -> int:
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
    start, rows, columns, down, across = matrix
    stretches, panels, pairs, _ = words.shape
    lines = np.int64(scratch.ctypes.data)
    while True:
        first = _next_task(counter) * TASK_ROWS
        if first >= stretches * panels:
            break
        for index in range(first, min(first + TASK_ROWS, stretches * panels)):
            # Neighbours in memory come one after the other.
            if down == 4:
                stretch, panel = divmod(index, panels)
            else:
                panel, stretch = divmod(index, stretches)
            row = panel * LANES
            column = stretch * 2 * pairs
            width = max(0, min(2 * pairs, columns - column))
            _gather(start + row * down + column * across, down, across, rows - row, width, lines, 2 * pairs)
            _round_panel(lines, pairs, _panel(words, stretch, panel), _panel(scales, stretch, panel))


@kernel(parallel=True)
def round_rows(matrix: Matrix, words: Array, scales: Array, scratch: Array) -> None:
    """Round a matrix into `words` and `scales`. `scratch` has a row of `STRETCH` lines for each thread."""
    counter = _counter()
    for thread in prange(len(scratch)):
        _round_some(matrix, words, scales, scratch[thread], counter)


@helper
def _write_sums(at: int, sums: Vector, scale: float, scales: Vector, onto: bool) -> None:
    scaled = simd.multiply(_as_floats(sums), splat(scale))
    simd.store(at, fma(scaled, scales, load(at) if onto else splat(0)))


@helper
def _multiply_rows(
    count: int,
    left: int,
    right: int,
    pairs: int,
    left_scales: int,
    right_scales: Vector,
    out: int,
    stride: int,
    onto: bool,
) -> None:
    """Multiply 5 or 6 rows of a panel by a whole one: as many sums as AVX2 has registers for."""
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(0)
    for row in range(count):
        simd.prefetch(out + row * stride)
    for pair in range(pairs):
        at = left + pair * LINE
        line = load(right + pair * LINE)
        sum0 = _dot_pairs(at, line, sum0)
        sum1 = _dot_pairs(at + 4, line, sum1)
        sum2 = _dot_pairs(at + 8, line, sum2)
        sum3 = _dot_pairs(at + 12, line, sum3)
        sum4 = _dot_pairs(at + 16, line, sum4)
        if count == 6:
            sum5 = _dot_pairs(at + 20, line, sum5)
    sums = sum0, sum1, sum2, sum3, sum4, sum5
    for row in range(count):
        _write_sums(out + row * stride, sums[row], floats(left_scales)[row], right_scales, onto)


@helper
def _multiply_panels(
    left: int, right: int, pairs: int, left_scales: int, right_scales: Vector, out: int, stride: int, onto: bool
) -> None:
    _multiply_rows(6, left, right, pairs, left_scales, right_scales, out, stride, onto)
    for i in range(6, LANES, 5):
        _multiply_rows(5, left + 4 * i, right, pairs, left_scales + 4 * i, right_scales, out + i * stride, stride, onto)


@routine
def _multiply_some(
    left: Array, left_scales: Array, right: Array, right_scales: Array, out: Array, counter: Array
) -> None:
    stretches, rows, pairs, _ = left.shape
    columns = right.shape[1]
    tasks_down = (rows + TASK_ROWS - 1) // TASK_ROWS
    tasks_across = (columns + TASK_COLUMNS - 1) // TASK_COLUMNS
    while True:
        task = _next_task(counter)
        if task >= tasks_down * tasks_across:
            break
        first_row = task % tasks_down * TASK_ROWS
        first_column = task // tasks_down * TASK_COLUMNS
        for stretch in range(stretches):
            for row in range(first_row, min(first_row + TASK_ROWS, rows)):
                for column in range(first_column, min(first_column + TASK_COLUMNS, columns)):
                    _multiply_panels(
                        _panel(left, stretch, row),
                        _panel(right, stretch, column),
                        pairs,
                        _panel(left_scales, stretch, row),
                        load(_panel(right_scales, stretch, column)),
                        _panel(out, row * LANES, column * LANES),
                        out.strides[0],
                        stretch > 0,
                    )


@kernel(parallel=True)
def multiply(left: Array, left_scales: Array, right: Array, right_scales: Array, out: Array, threads: int) -> None:
    """out = left @ right.T, in whole panels, each with its scales. The threads change the order of no sum."""
    counter = _counter()
    for _ in prange(threads):
        _multiply_some(left, left_scales, right, right_scales, out, counter)
