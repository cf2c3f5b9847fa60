"""Norms, biases and the gate of a Llama token step. Operands are addresses."""

from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tensorbit.cpu.jit import helper, routine
from tensorbit.cpu.simd import LANES, floats, larger, largest, load, splat
from tensorbit.pattern import Array

F = np.float32


class Norm(NamedTuple):
    first: int  # token
    last: int
    source: int
    weight: int
    target: int
    width: int


class Elementwise(NamedTuple):
    """Changes some columns of `out`, by those of `other`."""

    first: int
    last: int
    other: int
    out: int
    stride: int


NORM_FIELDS, ELEMENTWISE_FIELDS = len(Norm._fields), len(Elementwise._fields)


@helper
def exp(x: float) -> float:
    """exp as a polynomial, which vectorises where libm's call does not. Relative error 3e-7."""
    x = min(max(x, F(-87)), F(88))
    whole = np.floor(x * F(1.442695041) + F(0.5))
    r = x - whole * F(0.693359375) + whole * F(2.12194440e-4)
    tail = F(1 / 24) + r * (F(1 / 120) + r * F(1 / 720))
    series = F(1) + r * (F(1) + r * (F(0.5) + r * (F(1 / 6) + r * tail)))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@routine
def normalise(source: int, weight: int, target: int, width: int, epsilon: float) -> None:
    x, w, out = floats(source), floats(weight), floats(target)
    energy = F(0)
    for i in range(width):
        energy += x[i] * x[i]
    scale = F(1) / np.sqrt(energy / F(width) + F(epsilon))
    for i in range(width):
        out[i] = x[i] * scale * w[i]


@routine
def norm(raw: Array, tokens: int, epsilon: float) -> None:
    op = Norm(*to_fixed_tuple(raw[1:], NORM_FIELDS))
    for token in range(op.first, min(op.last, tokens)):
        normalise(op.source + 4 * token * op.width, op.weight, op.target + 4 * token * op.width, op.width, epsilon)


@routine
def bias(raw: Array, tokens: int) -> None:
    op = Elementwise(*to_fixed_tuple(raw[1:], ELEMENTWISE_FIELDS))
    for token in range(tokens):
        for i in range(op.first, op.last):
            floats(op.out)[token * op.stride + i] += floats(op.other)[i]


@routine
def gate(raw: Array, tokens: int) -> None:
    """out = silu(out) * other"""
    op = Elementwise(*to_fixed_tuple(raw[1:], ELEMENTWISE_FIELDS))
    for token in range(tokens):
        start = 4 * (token * op.stride + op.first)
        g, u = floats(op.out + start), floats(op.other + start)
        for i in range(op.last - op.first):
            g[i] = g[i] * u[i] / (F(1) + exp(-g[i]))


@routine
def exponentiate(at: int, count: int, scale: float) -> float:
    """Softmax's numerators, in place; returns their sum."""
    scores, peaks, result = floats(at), splat(-np.inf), F(0)
    for i in range(0, count - LANES + 1, LANES):
        peaks = larger(peaks, load(at + 4 * i))
    top = largest(peaks)
    for i in range(count - count % LANES, count):
        top = max(top, scores[i])
    for i in range(count):
        scores[i] = exp((scores[i] - top) * scale)
        result += scores[i]
    return result
