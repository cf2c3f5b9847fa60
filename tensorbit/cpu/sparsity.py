"""N:M selection, packing, checking and the solvers' inner steps. `tensorbit.kernels` documents each.

Magnitudes are compared as integers: with the sign bit cleared, the bits of a float order as it does.
2:4 has branch-free loops of its own, which LLVM vectorises.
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
def _top(scores: Array, n: int) -> int:
    """A bit for each of the n highest scores."""
    mask = 0
    for i in range(len(scores)):
        ahead = 0
        for j in range(len(scores)):
            ahead += (scores[j] > scores[i]) | ((scores[j] == scores[i]) & (j < i))
        mask |= np.int64(ahead < n) << i
    return mask


@kernel(parallel=True)
def select(weights: Array, unsigned: int, n: int, m: int, out: Array) -> None:
    for row in prange(weights.shape[0]):
        w, kept = weights[row], out[row]
        if n == 2 and m == 4:
            for g in range(len(w) // 4):
                a, b, c, d = w[4 * g], w[4 * g + 1], w[4 * g + 2], w[4 * g + 3]
                ka, kb, kc, kd = _top_two(a & unsigned, b & unsigned, c & unsigned, d & unsigned)
                kept[4 * g], kept[4 * g + 1], kept[4 * g + 2], kept[4 * g + 3] = (a * ka, b * kb, c * kc, d * kd)
            continue
        scores = np.empty(m, np.int32)
        for start in range(0, len(w), m):
            for i in range(m):
                scores[i] = w[start + i] & unsigned
            mask = _top(scores, n)
            for i in range(m):
                kept[start + i] = w[start + i] * (mask >> i & 1)


@helper
def _pack_row_2of4(w: Array, unsigned: int, pairs: Array, codes: Array) -> None:
    for g in range(len(w) // 4):
        a, b, c, d = w[4 * g], w[4 * g + 1], w[4 * g + 2], w[4 * g + 3]
        ka, kb, kc, kd = _top_two(
            np.int32(a & unsigned), np.int32(b & unsigned), np.int32(c & unsigned), np.int32(d & unsigned)
        )
        pairs[2 * g] = a if ka else b if kb else c
        pairs[2 * g + 1] = d if kd else c if kc else b
        codes[g] = (0 if ka else 1 if kb else 2) | (12 if kd else 8 if kc else 4)


@helper
def _pack_row(w: Array, unsigned: int, n: int, scores: Array, kept: Array, codes: Array) -> None:
    m, slot = len(scores), 0
    for g in range(len(w) // m):
        for i in range(m):
            scores[i] = w[g * m + i] & unsigned
        mask = _top(scores, n)
        codes[g] = mask
        for i in range(m):
            if mask >> i & 1:
                kept[slot] = w[g * m + i]
                slot += 1


@kernel(parallel=True)
def pack(weights: Array, unsigned: int, n: int, m: int, values: Array, positions: Array) -> None:
    groups, per_word = values.shape[1], 32 // m
    for tile in prange(values.shape[0]):
        kept = np.empty((TILE, groups * n), weights.dtype)
        codes = np.zeros(positions.shape[1] * per_word, np.uint32)
        scores, padding = np.empty(m, np.int32), np.zeros(weights.shape[1], weights.dtype)
        for lane in range(TILE):
            w = weights[tile * TILE + lane] if tile * TILE + lane < len(weights) else padding
            if n == 2 and m == 4:
                _pack_row_2of4(w, unsigned, kept[lane], codes)
            else:
                _pack_row(w, unsigned, n, scores, kept[lane], codes)
            for word in range(positions.shape[1]):
                joined = 0
                for i in range(per_word):
                    joined |= np.int64(codes[np.uint64(word * per_word + i)]) << (i * m)
                positions[tile, word, lane] = joined
        if n * weights.itemsize == 4:  # a group's values move as one word
            source, target = kept.view(np.int32), values[tile].reshape(groups, TILE * n).view(np.int32)
            for g in range(groups):
                for lane in range(TILE):
                    target[g, lane] = source[lane, g]
            continue
        for g in range(groups):
            for lane in range(TILE):
                for k in range(n):
                    values[tile, g, lane, k] = kept[lane, g * n + k]


@kernel(parallel=True)
def unpack(values: Array, positions: Array, n: int, m: int, out: Array) -> None:
    per_word = 32 // m
    for row in prange(out.shape[0]):
        tile, lane, w = row // TILE, row % TILE, out[row]
        w[:] = 0
        for g in range(values.shape[1]):
            if n == 2 and m == 4:
                code = positions[tile, g >> 3, lane] >> (4 * (g & 7))
                w[4 * g + (code & 3)] = values[tile, g, lane, 0]
                w[4 * g + (code >> 2 & 3)] = values[tile, g, lane, 1]
                continue
            code, slot = positions[tile, g // per_word, lane] >> (m * (g % per_word)), 0
            for i in range(m):
                if code >> i & 1 and slot < n:
                    w[g * m + i] = values[tile, g, lane, slot]
                    slot += 1


@helper
def _faults(w: Array, unsigned: int, infinity: int, n: int, m: int) -> tuple[int, int]:
    crowded = broken = 0
    for i in range(len(w)):
        broken += (w[i] & unsigned) >= infinity
    for g in range(len(w) // m if n < m else 0):
        used = 0
        for i in range(m):
            used += (w[g * m + i] & unsigned) != 0
        crowded += used > n
    return crowded, broken


@kernel(parallel=True)
def check(weights: Array, unsigned: int, infinity: int, n: int, m: int, counts: Array) -> None:
    by_row = np.empty((2, len(weights)), np.int64)  # prange loses a sum that is added to under a condition
    for row in prange(len(weights)):
        by_row[0, row], by_row[1, row] = _faults(weights[row], unsigned, infinity, n, m)
    counts[0], counts[1] = by_row[0].sum(), by_row[1].sum()


@helper
def _settle(v: float, keep: bool, target: float, rescale: float) -> tuple[float, float, float]:
    z = v if keep else np.float32(0)
    u = (v - z) * rescale
    return z, u, z - u - target


@kernel(parallel=True)
def project(step: Array, target: Array, rescale: float, n: int, m: int, sparse: Array, dual: Array) -> None:
    for row in prange(step.shape[0]):
        s, t, z, u = step[row], target[row], sparse[row], dual[row]
        v, keep = t + s + u, np.empty(len(s), np.bool_)
        if n == 2 and m == 4:
            for g in range(len(s) // 4):
                keep[4 * g], keep[4 * g + 1], keep[4 * g + 2], keep[4 * g + 3] = _top_two(
                    abs(v[4 * g]), abs(v[4 * g + 1]), abs(v[4 * g + 2]), abs(v[4 * g + 3])
                )
        else:
            scores = np.abs(v)
            for start in range(0, len(s), m):
                mask = _top(scores[start : start + m], n)
                for i in range(m):
                    keep[start + i] = mask >> i & 1
        for i in range(len(s)):
            z[i], u[i], s[i] = _settle(v[i], keep[i], t[i], np.float32(rescale))


@kernel(parallel=True, fastmath={"contract"})
def sweep(weights: Array, factor: Array, n: int, m: int, errors: Array) -> None:
    for row in prange(weights.shape[0]):
        w, scores = weights[row], np.empty(m, np.float32)
        for start in range(0, len(w), m):
            for i in range(m):
                scores[i] = abs(w[start + i] / factor[start + i, start + i])
            mask = _top(scores, n)
            for j in range(start, start + m):
                if mask >> (j - start) & 1:
                    errors[row, j] = 0
                    continue
                error = errors[row, j] = w[j] / factor[j, j]
                later, slope = w[j + 1 :], factor[j, j + 1 :]
                for k in range(len(later)):
                    later[k] -= error * slope[k]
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
    steps, spans = packing.steps, packing.spans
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
                    scale = _bf16(scales[tile, strip * spans + step * spans // steps, lane])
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
