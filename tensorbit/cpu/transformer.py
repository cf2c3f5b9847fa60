"""The rest of a Llama token step: norms, rotary positions, attention and the gate. Operands are addresses.

A head's cache is its keys as [positions / 16, width, 16], so that 16 scores come from one vector,
followed by its values as [positions, width rounded up to 16].
"""

import numpy as np
from numba import carray

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, routine
from tensorbit.cpu.simd import LANES, add, floats, fma, load, splat
from tensorbit.pattern import Array

F = np.float32


@helper
def _exp(x: float) -> float:
    """exp as a polynomial, which vectorises where libm's call does not. Relative error 3e-7."""
    x = min(max(x, F(-87)), F(88))
    whole = np.floor(x * F(1.442695041) + F(0.5))
    r = x - whole * F(0.693359375) + whole * F(2.12194440e-4)
    tail = F(1 / 24) + r * (F(1 / 120) + r * F(1 / 720))
    series = F(1) + r * (F(1) + r * (F(0.5) + r * (F(1 / 6) + r * tail)))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@routine
def _normalise(source: int, weight: int, target: int, width: int, epsilon: float) -> None:
    x, w, out = floats(source), floats(weight), floats(target)
    energy = F(0)
    for i in range(width):
        energy += x[i] * x[i]
    scale = F(1) / np.sqrt(energy / F(width) + F(epsilon))
    for i in range(width):
        out[i] = x[i] * scale * w[i]


@routine
def norm(op: Array, tokens: int, epsilon: float) -> None:
    first, last, source, weight, target, width = op[1:7]
    for token in range(first, min(last, tokens)):
        _normalise(source + 4 * token * width, weight, target + 4 * token * width, width, epsilon)


@routine
def bias(op: Array, tokens: int) -> None:
    first, last, values, out, stride = op[1:6]
    for token in range(tokens):
        for i in range(first, last):
            floats(out)[token * stride + i] += floats(values)[i]


@routine
def gate(op: Array, tokens: int) -> None:
    """gates = silu(gates) * ups"""
    first, last, gates, ups, stride = op[1:6]
    for token in range(tokens):
        g, u = floats(gates + 4 * (token * stride + first)), floats(ups + 4 * (token * stride + first))
        for i in range(last - first):
            g[i] = g[i] * u[i] / (F(1) + _exp(-g[i]))


@helper
def _head_cache(cache: int, capacity: int, slot: int, width: int) -> tuple[int, int, int]:
    padded = (width + LANES - 1) // LANES * LANES
    keys = cache + 4 * slot * capacity * (width + padded)
    return keys, keys + 4 * capacity * width, padded


@helper
def _rotate(at: int, weight: int, angles: int, width: int, epsilon: float) -> None:
    if weight:
        _normalise(at, weight, at, width, epsilon)
    half = width // 2
    x, cos, sin = floats(at), floats(angles), floats(angles + 4 * half)
    for i in range(half):
        x[i], x[half + i] = x[i] * cos[i] - x[half + i] * sin[i], x[half + i] * cos[i] + x[i] * sin[i]


@routine
def remember(op: Array, tokens: int, position: int, cache: int, capacity: int, epsilon: float) -> None:
    """Rotate the queries and keys of some tokens, and put their keys and values in the cache."""
    first, last, q, k, v, angles, q_norm, k_norm, heads, kv_heads, width, slot = op[1:13]
    for token in range(first, min(last, tokens)):
        turn, place = angles + 4 * token * width, position + token
        for head in range(heads):
            _rotate(q + 4 * (token * heads + head) * width, q_norm, turn, width, epsilon)
        for head in range(kv_heads):
            offset = 4 * (token * kv_heads + head) * width
            _rotate(k + offset, k_norm, turn, width, epsilon)
            keys, values, padded = _head_cache(cache, capacity, slot + head, width)
            for i in range(width):
                floats(keys)[(place // LANES * width + i) * LANES + place % LANES] = floats(k + offset)[i]
                floats(values)[place * padded + i] = floats(v + offset)[i]


@helper
def _score(query: int, keys: int, width: int, start: int, stop: int, scores: int) -> None:
    q = floats(query)
    for tile in range(start // LANES, (stop + LANES - 1) // LANES):
        at, a, b = keys + 64 * tile * width, splat(0), splat(0)
        for i in range(0, width, 2):
            a = fma(splat(q[i]), load(at + 64 * i), a)
            b = fma(splat(q[i + 1]), load(at + 64 * i + 64), b)
        simd.store(scores + 64 * tile, add(a, b))


@routine
def exponentiate(scores: Array, scale: float) -> float:
    """Softmax's numerators, in place; returns their sum."""
    top, result = scores[0], F(0)
    for i in range(len(scores)):
        top = max(top, scores[i])
    for i in range(len(scores)):
        scores[i] = _exp((scores[i] - top) * scale)
    for i in range(len(scores)):
        result += scores[i]
    return result


@helper
def _mix(weights: int, values: int, padded: int, start: int, stop: int, out: int) -> None:
    p, wide = floats(weights), padded - padded % 64
    for i in range(0, wide, 64):
        a = b = c = d = splat(0)
        for place in range(start, stop):
            share, at = splat(p[place]), values + 4 * (place * padded + i)
            a, b = fma(share, load(at), a), fma(share, load(at + 64), b)
            c, d = fma(share, load(at + 128), c), fma(share, load(at + 192), d)
        for j, part in enumerate((a, b, c, d)):
            simd.store(out + 4 * i + 64 * j, part)
    for i in range(wide, padded, LANES):
        a = splat(0)
        for place in range(start, stop):
            a = fma(splat(p[place]), load(values + 4 * (place * padded + i)), a)
        simd.store(out + 4 * i, a)


@routine
def attend(op: Array, tokens: int, position: int, cache: int, capacity: int) -> None:
    """Some heads' attention for every token. The result takes the query's place."""
    first, last, q, heads, kv_heads, width, slot, window = op[1:9]
    scratch = np.empty(capacity + width + LANES, np.float32)
    scores = np.int64(scratch.ctypes.data)
    for head in range(first, last):
        keys, values, padded = _head_cache(cache, capacity, slot + head // (heads // kv_heads), width)
        for token in range(tokens):
            query, stop = q + 4 * (token * heads + head) * width, position + token + 1
            start = max(0, stop - window) if window else 0
            _score(query, keys, width, start, stop, scores)
            mass = exponentiate(scratch[start:stop], F(1 / np.sqrt(width)))
            _mix(scores, values, padded, start, stop, scores + 4 * capacity)
            out = carray(floats(query), width)
            for i in range(width):
                out[i] = scratch[capacity + i] / mass
