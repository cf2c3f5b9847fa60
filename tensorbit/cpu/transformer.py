"""Norms, biases and the gate of a Llama token step. Operands are addresses."""

from typing import NamedTuple

import numpy as np

from tensorbit.cpu.jit import OpKernel, helper, routine
from tensorbit.cpu.simd import LANES, floats, larger, largest, load, reader, splat, store

f32 = np.float32  # a plain constant would widen its sum to fp64


class Norm(NamedTuple):
    """The op that applies RMSNorm to some tokens."""

    first: int  # token
    last: int
    source: int
    weight: int
    target: int
    width: int
    epsilon: int  # the address of an fp32


class Elementwise(NamedTuple):
    """The op that changes some columns of `out`, by those of `other`."""

    first: int
    last: int
    other: int
    out: int
    stride: int


_read_norm = reader(Norm)
_read_elementwise = reader(Elementwise)


@helper
def exp(x: float) -> float:
    """exp as a polynomial, which vectorises where libm's call does not. Relative error 3e-7."""
    x = min(max(x, f32(-87)), f32(88))
    whole = np.floor(x * f32(1.442695041) + f32(0.5))  # x / ln 2, rounded
    rest = x - whole * f32(0.693359375) + whole * f32(2.12194440e-4)  # ln 2 in two parts, for precision
    tail = f32(1 / 24) + rest * (f32(1 / 120) + rest * f32(1 / 720))
    series = f32(1) + rest * (f32(1) + rest * (f32(0.5) + rest * (f32(1 / 6) + rest * tail)))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)  # times 2^whole


@routine
def normalise(source: int, weight: int, target: int, width: int, epsilon: int) -> None:
    x = floats(source)
    squares = f32(0)
    for i in range(width):
        squares += x[i] * x[i]
    scale = f32(1) / np.sqrt(squares / f32(width) + floats(epsilon)[0])
    for i in range(width):
        floats(target)[i] = x[i] * scale * floats(weight)[i]


@OpKernel
def norm(fields: int, tokens: int, _scratch: int) -> None:
    op = _read_norm(fields)
    for token in range(op.first, min(op.last, tokens)):
        normalise(op.source + 4 * token * op.width, op.weight, op.target + 4 * token * op.width, op.width, op.epsilon)


@OpKernel
def add_norm(fields: int, tokens: int, _scratch: int) -> None:
    """Add the normed source to the target. The source is overwritten."""
    op = _read_norm(fields)
    for token in range(op.first, min(op.last, tokens)):
        source = op.source + 4 * token * op.width
        normalise(source, op.weight, source, op.width, op.epsilon)
        for i in range(op.width):
            floats(op.target)[token * op.width + i] += floats(source)[i]


@OpKernel
def bias(fields: int, tokens: int, _scratch: int) -> None:
    op = _read_elementwise(fields)
    for token in range(tokens):
        for i in range(op.first, op.last):
            floats(op.out)[token * op.stride + i] += floats(op.other)[i]


@OpKernel
def gate(fields: int, tokens: int, _scratch: int) -> None:
    """out = silu(out) * other"""
    op = _read_elementwise(fields)
    for token in range(tokens):
        start = 4 * (token * op.stride + op.first)
        gates = floats(op.out + start)
        ups = floats(op.other + start)
        for i in range(op.last - op.first):
            gates[i] = gates[i] * ups[i] / (f32(1) + exp(-gates[i]))


@OpKernel
def gelu_gate(fields: int, tokens: int, _scratch: int) -> None:
    """out = gelu(out) * other, in the form with tanh, which is a sigmoid of twice its argument."""
    op = _read_elementwise(fields)
    for token in range(tokens):
        start = 4 * (token * op.stride + op.first)
        gates = floats(op.out + start)
        ups = floats(op.other + start)
        for i in range(op.last - op.first):
            argument = f32(1.5957691216) * gates[i] * (f32(1) + f32(0.044715) * gates[i] * gates[i])
            gates[i] = gates[i] * ups[i] / (f32(1) + exp(-argument))


GATES = {"silu": gate, "gelu_pytorch_tanh": gelu_gate}


@routine
def exponentiate(at: int, count: int, scale: float) -> float:
    """Turn scores into softmax's numerators, in place, and return their sum. The LANES floats after them are lost."""
    scores = floats(at)
    store(at + 4 * count, splat(-np.inf))  # so that there are only whole vectors
    padded = (count + LANES - 1) // LANES * LANES
    peaks = splat(-np.inf)
    for i in range(0, padded, LANES):
        peaks = larger(peaks, load(at + 4 * i))
    top = largest(peaks)
    result = f32(0)
    for i in range(padded):
        scores[i] = exp((scores[i] - top) * scale)
        result += scores[i]
    return result
