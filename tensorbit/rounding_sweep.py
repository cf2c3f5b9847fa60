"""The inner loop of GPTQ: round a chunk of columns in turn, and move the later ones to make up for each error.

Rows do not depend on each other, so this is written once, on numbers that stand for several rows at a time.
cpu/rounding.py compiles it for vectors of rows, and cuda/rounding.py for a thread that takes one row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorbit.pattern import Array

CHUNK = 256  # columns at most
LARGEST_GROUP = 64
ROWS_AT_ONCE = 32  # on a CPU, where a chunk of so many stays in the first cache. The rows must be a multiple of it.
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
TINY = np.float32(1e-30)  # a smaller scale counts as 0, since its inverse could overflow
HUGE = np.float32(3e38)
Number = Any  # one fp32 value for each of some rows


class Grid(NamedTuple):
    """The values that a group's weights can take, apart from its levels and its steps."""

    group_size: int
    largest_multiple: int  # of the step, that a scale or an offset can be. With 0, a scale is any bf16 multiple.
    positive: int  # whether no scale is negative
    has_offsets: int


class Chunk(NamedTuple):
    """The arrays of one sweep, flat and in fp32. `kernels.round_chunk` gives their shapes and meanings."""

    values: Array
    kept: Array
    feedback: Array
    importance: Array
    steps: Array
    levels: Array
    trials: Array
    scales: Array
    offsets: Array
    losses: Array


class Lanes(NamedTuple):
    """What a device supplies: how many rows a Number holds, and the operations on one beside + - * and /."""

    width: int
    compile: Callable[[Any], Any]
    read: Any  # (array, index)
    write: Any  # (array, index, number)
    splat: Any  # (float)
    if_less: Any  # (a, b, then, otherwise)
    nearest_integer: Any
    nearest_bf16: Any


def make_sweep(lanes: Lanes) -> Any:
    width, device, read, write, splat, if_less, nearest_integer, nearest_bf16 = lanes

    @device
    def smaller(a: Number, b: Number) -> Number:
        return if_less(a, b, a, b)

    @device
    def larger(a: Number, b: Number) -> Number:
        return if_less(b, a, a, b)

    @device
    def inverse(scale: Number) -> Number:
        is_tiny = if_less(larger(scale, splat(ZERO) - scale), splat(TINY), splat(ONE), splat(ZERO))
        return (splat(ONE) - is_tiny) / (scale + is_tiny)

    @device
    def nearest_level(value: Number, levels: Array) -> Number:
        lowest, highest = levels[0], levels[len(levels) - 1]
        if highest - lowest < len(levels):  # no integer between them is missing
            return smaller(larger(nearest_integer(value), splat(lowest)), splat(highest))
        level = splat(lowest)
        for index in range(1, len(levels)):
            middle = HALF * (levels[index - 1] + levels[index])
            level = if_less(value, splat(middle), level, splat(levels[index]))
        return level

    @device
    def storable(size: Number, step: Number, least_multiple: float, largest_multiple: int) -> Number:
        """The nearest scale or offset that a file can hold. A size of 0 stays 0, and a step of 0 allows any."""
        multiple = larger(nearest_integer(size * inverse(step)), splat(least_multiple))
        if largest_multiple:
            stored = smaller(multiple, splat(np.float32(largest_multiple))) * step
        else:
            stored = nearest_bf16(if_less(splat(ZERO), step, multiple * step, size))
        return if_less(size, splat(TINY), splat(ZERO), stored)

    @device
    def choose_scale(
        wanted: Array, importance: Array, levels: Array, trials: Array, step: Number, offset_step: Number, grid: Grid
    ) -> tuple[Number, Number]:
        """The storable scale and offset that leave a group's `wanted` values the least weighted squared error."""
        low = high = splat(ZERO)
        for column in range(grid.group_size):
            low = smaller(low, read(wanted, column * width))
            high = larger(high, read(wanted, column * width))
        unit = inverse(high - low)  # errors are measured in it, so that their squares cannot underflow
        best_error = splat(HUGE)
        best_scale = best_offset = splat(ZERO)
        # Each trial lets the extreme values reach past the last levels. With offsets, each end has its own trial.
        variants = len(trials) if grid.has_offsets else 2 - grid.positive
        for trial in range(len(trials)):
            for variant in range(variants):
                bottom = splat(levels[0] - trials[trial])
                offset = splat(ZERO)
                if grid.has_offsets:
                    top = splat(levels[len(levels) - 1] + trials[variant])
                    scale = storable((high - low) / (top - bottom), step, ONE, grid.largest_multiple)
                    centred = (scale * (top + bottom) - high - low) * splat(HALF)
                    offset = storable(centred, offset_step, ZERO, grid.largest_multiple)
                else:
                    top = splat(levels[len(levels) - 1] + trials[trial])
                    sign = splat(ONE if variant == 0 else -ONE)
                    ends = low * sign, high * sign
                    size = larger(smaller(ends[0], ends[1]) / bottom, larger(ends[0], ends[1]) / top)
                    scale = storable(size, step, ONE, grid.largest_multiple) * sign
                to_levels = inverse(scale)
                error = splat(ZERO)
                for column in range(grid.group_size):
                    value = (read(wanted, column * width) + offset) * to_levels
                    miss = value - nearest_level(value, levels)
                    error = error + miss * miss * splat(importance[column])
                error = error * (scale * unit) * (scale * unit)
                best_scale = if_less(error, best_error, scale, best_scale)
                best_offset = if_less(error, best_error, offset, best_offset)
                best_error = smaller(error, best_error)
        return best_scale, best_offset

    @device
    def sweep(chunk: Chunk, grid: Grid, row: int, current: Array, wanted: Array) -> None:
        """Round the rows of one Number, from `row` on. `current` has room for a chunk, and `wanted` for a group."""
        rows = len(chunk.losses)
        columns = len(chunk.importance)
        is_masked = len(chunk.kept) == len(chunk.values)
        has_feedback = len(chunk.feedback) == columns * columns
        step = read(chunk.steps, row)
        offset_step = read(chunk.steps, rows + row)
        loss = read(chunk.losses, row)
        for column in range(columns):
            write(current, column * width, read(chunk.values, column * rows + row))
        for group in range(columns // grid.group_size):
            first = group * grid.group_size
            for column in range(first, first + grid.group_size):
                kept = read(chunk.kept, column * rows + row) if is_masked else splat(ONE)
                write(wanted, (column - first) * width, read(current, column * width) * kept)
            importance = chunk.importance[first:]
            scale, offset = choose_scale(wanted, importance, chunk.levels, chunk.trials, step, offset_step, grid)
            write(chunk.scales, group * rows + row, scale)
            write(chunk.offsets, group * rows + row, offset)
            to_levels = inverse(scale)
            for column in range(first, first + grid.group_size):
                value = read(current, column * width)
                kept = read(chunk.kept, column * rows + row) if is_masked else splat(ONE)
                level = nearest_level((value + offset) * to_levels, chunk.levels) * kept
                write(chunk.values, column * rows + row, level)
                error = value + offset - level * scale
                loss = loss + error * error * splat(chunk.importance[column])
                if not has_feedback:
                    continue
                shares = chunk.feedback[column * columns :]
                for later in range(column + 1, columns):
                    moved = read(current, later * width) - error * splat(shares[later])
                    write(current, later * width, moved)
        write(chunk.losses, row, loss)

    return sweep
