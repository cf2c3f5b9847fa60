"""N:M selection, packing, checking and the solvers' inner steps. `tensorbit.kernels` documents each.

Magnitudes are compared as integers: with the sign bit cleared, the bits of a float order as it does.
`no_sign` is the mask that clears it. 2:4 has branch-free loops of its own, which LLVM vectorises.
That is also why these loops count and multiply with booleans.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import prange

from tensorbit.cpu.jit import helper, kernel
from tensorbit.pattern import STEP, STRIP, TILE, Array, Packing


@helper
def _top_two(a: float, b: float, c: float, d: float) -> tuple[bool, bool, bool, bool]:
    """Whether each of four scores beats at least two others. A tie goes to the earlier one."""
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
    return (
        (ab & ac) | (ad & (ab | ac)),
        (bc & bd) | ((not ab) & (bc | bd)),
        not ((ac & bc) | ((not cd) & (ac | bc))),
        not ((ad & bd) | (cd & (ad | bd))),
    )


@helper
def _top_mask(scores: Array, n: int) -> int:
    """A bit for each of the n highest scores."""
    mask = 0
    for i in range(len(scores)):
        ahead = 0
        for j in range(len(scores)):
            ahead += (scores[j] > scores[i]) | ((scores[j] == scores[i]) & (j < i))
        mask |= np.int64(ahead < n) << i
    return mask


@kernel(parallel=True)
def select(weights: Array, no_sign: int, n: int, m: int, out: Array) -> None:
    for row in prange(weights.shape[0]):
        w = weights[row]
        kept = out[row]
        if n == 2 and m == 4:
            for group in range(len(w) // 4):
                a, b, c, d = w[4 * group], w[4 * group + 1], w[4 * group + 2], w[4 * group + 3]
                keep_a, keep_b, keep_c, keep_d = _top_two(a & no_sign, b & no_sign, c & no_sign, d & no_sign)
                kept[4 * group] = a * keep_a
                kept[4 * group + 1] = b * keep_b
                kept[4 * group + 2] = c * keep_c
                kept[4 * group + 3] = d * keep_d
            continue
        scores = np.empty(m, np.int32)
        for start in range(0, len(w), m):
            for i in range(m):
                scores[i] = w[start + i] & no_sign
            mask = _top_mask(scores, n)
            for i in range(m):
                kept[start + i] = w[start + i] * (mask >> i & 1)


@helper
def _first_of(one: int, take_one: bool, two: int, take_two: bool, otherwise: int) -> int:
    if take_one:
        return one
    return two if take_two else otherwise


@helper
def _pack_row_2of4(w: Array, no_sign: int, pairs: Array, codes: Array) -> None:
    for group in range(len(w) // 4):
        a, b, c, d = w[4 * group], w[4 * group + 1], w[4 * group + 2], w[4 * group + 3]
        keep_a, keep_b, keep_c, keep_d = _top_two(
            np.int32(a & no_sign), np.int32(b & no_sign), np.int32(c & no_sign), np.int32(d & no_sign)
        )
        pairs[2 * group] = _first_of(a, keep_a, b, keep_b, c)
        pairs[2 * group + 1] = _first_of(d, keep_d, c, keep_c, b)
        codes[group] = _first_of(0, keep_a, 1, keep_b, 2) | (_first_of(3, keep_d, 2, keep_c, 1) << 2)


@helper
def _pack_row(w: Array, no_sign: int, n: int, scores: Array, kept: Array, codes: Array) -> None:
    m = len(scores)
    slot = 0
    for group in range(len(w) // m):
        for i in range(m):
            scores[i] = w[group * m + i] & no_sign
        mask = _top_mask(scores, n)
        codes[group] = mask
        for i in range(m):
            if mask >> i & 1:
                kept[slot] = w[group * m + i]
                slot += 1


@kernel(parallel=True)
def pack(weights: Array, no_sign: int, n: int, m: int, values: Array, positions: Array) -> None:
    groups = values.shape[1]
    per_word = 32 // m
    for tile in prange(values.shape[0]):
        kept = np.empty((TILE, groups * n), weights.dtype)
        codes = np.zeros(positions.shape[1] * per_word, np.uint32)
        scores = np.empty(m, np.int32)
        padding = np.zeros(weights.shape[1], weights.dtype)
        for lane in range(TILE):
            w = weights[tile * TILE + lane] if tile * TILE + lane < len(weights) else padding
            if n == 2 and m == 4:
                _pack_row_2of4(w, no_sign, kept[lane], codes)
            else:
                _pack_row(w, no_sign, n, scores, kept[lane], codes)
            for word in range(positions.shape[1]):
                joined = 0
                for i in range(per_word):
                    joined |= np.int64(codes[np.uint64(word * per_word + i)]) << (i * m)
                positions[tile, word, lane] = joined
        if n * weights.itemsize == 4:  # a group's values move as one word
            source = kept.view(np.int32)
            target = values[tile].reshape(groups, TILE * n).view(np.int32)
            for group in range(groups):
                for lane in range(TILE):
                    target[group, lane] = source[lane, group]
            continue
        for group in range(groups):
            for lane in range(TILE):
                for k in range(n):
                    values[tile, group, lane, k] = kept[lane, group * n + k]


@kernel(parallel=True)
def unpack(values: Array, positions: Array, n: int, m: int, out: Array) -> None:
    per_word = 32 // m
    for row in prange(out.shape[0]):
        tile, lane = row // TILE, row % TILE
        w = out[row]
        w[:] = 0
        for group in range(values.shape[1]):
            if n == 2 and m == 4:
                code = positions[tile, group >> 3, lane] >> (4 * (group & 7))
                w[4 * group + (code & 3)] = values[tile, group, lane, 0]
                w[4 * group + (code >> 2 & 3)] = values[tile, group, lane, 1]
                continue
            code = positions[tile, group // per_word, lane] >> (m * (group % per_word))
            slot = 0
            for i in range(m):
                if code >> i & 1 and slot < n:
                    w[group * m + i] = values[tile, group, lane, slot]
                    slot += 1


@helper
def _faults(w: Array, no_sign: int, infinity: int, n: int, m: int) -> tuple[int, int]:
    crowded = not_finite = 0
    for i in range(len(w)):
        not_finite += (w[i] & no_sign) >= infinity
    if n == m:
        return crowded, not_finite
    for group in range(len(w) // m):
        used = 0
        for i in range(m):
            used += (w[group * m + i] & no_sign) != 0
        crowded += used > n
    return crowded, not_finite


@kernel(parallel=True)
def check(weights: Array, no_sign: int, infinity: int, n: int, m: int, counts: Array) -> None:
    by_row = np.empty((2, len(weights)), np.int64)  # prange loses a sum that is added to under a condition
    for row in prange(len(weights)):
        by_row[0, row], by_row[1, row] = _faults(weights[row], no_sign, infinity, n, m)
    counts[0], counts[1] = by_row[0].sum(), by_row[1].sum()


@helper
def _admm_update(value: float, keep: bool, target: float, rescale: float) -> tuple[float, float, float]:
    """One weight's next sparse value, dual and step."""
    sparse = value if keep else np.float32(0)
    dual = (value - sparse) * rescale
    return sparse, dual, sparse - dual - target


@kernel(parallel=True)
def project(step: Array, target: Array, rescale: float, n: int, m: int, sparse: Array, dual: Array) -> None:
    for row in prange(step.shape[0]):
        step_row = step[row]
        target_row = target[row]
        sparse_row = sparse[row]
        dual_row = dual[row]
        values = target_row + step_row + dual_row
        keep = np.empty(len(values), np.bool_)
        if n == 2 and m == 4:
            for group in range(len(values) // 4):
                i = 4 * group
                keep[i], keep[i + 1], keep[i + 2], keep[i + 3] = _top_two(
                    abs(values[i]), abs(values[i + 1]), abs(values[i + 2]), abs(values[i + 3])
                )
        else:
            scores = np.abs(values)
            for start in range(0, len(values), m):
                mask = _top_mask(scores[start : start + m], n)
                for i in range(m):
                    keep[start + i] = mask >> i & 1
        for i in range(len(values)):
            update = _admm_update(values[i], keep[i], target_row[i], np.float32(rescale))
            sparse_row[i], dual_row[i], step_row[i] = update


@kernel(parallel=True, fastmath={"contract"})
def sweep(weights: Array, factor: Array, n: int, m: int, errors: Array) -> None:
    for row in prange(weights.shape[0]):
        w = weights[row]
        scores = np.empty(m, np.float32)
        for start in range(0, len(w), m):
            for i in range(m):
                scores[i] = abs(w[start + i] / factor[start + i, start + i])
            mask = _top_mask(scores, n)
            for j in range(start, start + m):
                if mask >> (j - start) & 1:
                    errors[row, j] = 0
                    continue
                error = errors[row, j] = w[j] / factor[j, j]
                later = w[j + 1 :]
                coupling = factor[j, j + 1 :]
                for k in range(len(later)):
                    later[k] -= error * coupling[k]
                w[j] = 0


@helper
def _bf16(stored: int) -> float:
    return np.int32(np.int32(stored) << 16).view(np.float32)


@helper
def _field(strip: Array, width: int, first_vector: int, step: int, lane: int, i: int) -> int:
    """One code's bits in one plane, where `Plane.locate` has them."""
    bits_before = step * width
    byte = strip[first_vector + (bits_before >> 3), lane, i]
    return (byte >> (8 - width - (bits_before & 7))) & ((1 << width) - 1)


@cache
def _expander(packing: Packing) -> Any:
    bits, sparse = packing.bits, packing.sparse
    steps, groups = packing.steps, packing.groups
    low_width = packing.planes[0].width
    high_vector = packing.planes[-1].first_vector
    level_of = np.array(packing.levels, np.float32)

    @kernel(variant=packing)
    def expand_rows(values: Array, positions: Array, scales: Array, factors: Array, first: int, out: Array) -> None:
        padded = np.empty(len(factors), np.float32)
        for row in range(len(out)):
            tile, lane = divmod(first + row, TILE)
            padded[:] = 0
            for strip in range(values.shape[1]):
                stored = values[tile, strip]
                for step in range(steps):
                    scale = _bf16(scales[tile, strip * groups + step * groups // steps, lane])
                    for i in range(STEP):
                        code = _field(stored, low_width, 0, step, lane, i)
                        if bits > low_width:
                            code |= _field(stored, bits - low_width, high_vector, step, lane, i) << low_width
                        column = STEP * step + i
                        if sparse:
                            position = (positions[tile, strip, step // 4, lane, i] >> (2 * (step % 4))) & 3
                            column = column // 2 * 4 + position
                        padded[strip * STRIP + column] += level_of[code] * scale
            for column in range(out.shape[1]):
                out[row, column] = padded[column] * _bf16(factors[column]) + np.float32(0)  # never -0

    return expand_rows


def expand(
    values: Array, positions: Array, scales: Array, factors: Array, packing: Packing, first: int, out: Array
) -> None:
    _expander(packing)(values, positions, scales, factors, first, out)
