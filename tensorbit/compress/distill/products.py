"""A layer's product and its slopes: torch's, or in 16-bit integers on a CPU that has nothing wider than AVX2."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.cpu import int16
from tensorbit.cpu.simd import LANES
from tensorbit.matmul import only_avx2
from tensorbit.pattern import ceil_div

FEWEST_WEIGHTS = 1 << 16  # below that, rounding costs more than it saves


class Rounded(NamedTuple):
    words: Tensor
    scales: Tensor
    rows: int


def _pays(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= FEWEST_WEIGHTS and only_avx2()


def rounded(matrix: Tensor) -> Rounded:
    """Of fp32, with any strides."""
    rows, columns = matrix.shape
    stretches = max(1, ceil_div(columns, int16.STRETCH))
    scales = torch.empty(stretches, ceil_div(rows, LANES), LANES)
    words = torch.empty(*scales.shape[:2], max(1, ceil_div(columns, 2 * stretches)), LANES, dtype=torch.int32)
    scratch = torch.empty(torch.get_num_threads(), int16.STRETCH * LANES)
    place = matrix.data_ptr(), rows, columns, 4 * matrix.stride(0), 4 * matrix.stride(1)
    int16.round_rows(place, words.numpy(), scales.numpy(), scratch.numpy())
    return Rounded(words, scales, rows)


def multiply(left: Rounded, right: Rounded) -> Tensor:
    """left @ right.T"""
    out = torch.empty(left.words.shape[1] * LANES, right.words.shape[1] * LANES)
    arrays = (x.numpy() for x in (left.words, left.scales, right.words, right.scales, out))
    int16.multiply(*arrays, torch.get_num_threads())
    return out[: left.rows, : right.rows].contiguous()


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return multiply(rounded(inputs), rounded(weight))

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        pairs = zip(context.needs_input_grad, (slope, slope.T), (weight.T, inputs.T), strict=True)
        return tuple(multiply(rounded(left), rounded(right)) if needed else None for needed, left, right in pairs)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Rounded, transposed: Rounded) -> Tensor:
        context.transposed = transposed
        return multiply(rounded(inputs), weight)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return multiply(rounded(slope), context.transposed), None, None


def _by_rows(product: Any, inputs: Tensor, *weights: Any) -> Tensor:
    out = product.apply(inputs.float().reshape(-1, inputs.shape[-1]), *weights)
    return out.view(*inputs.shape[:-1], out.shape[1])


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _pays(weight):
        return functional.linear(inputs, weight, bias)
    out = _by_rows(_Trained, inputs, weight)
    return out if bias is None else out + bias


def frozen(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """`linear`, for a weight that is rounded only once."""
    if not _pays(weight):
        return partial(functional.linear, weight=weight)
    both = rounded(weight), rounded(weight.T)
    return lambda inputs: _by_rows(_Frozen, inputs, *both)
