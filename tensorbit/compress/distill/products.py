"""A layer's product and its gradients: torch's, or in 16-bit integers on a CPU that has nothing wider than AVX2."""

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

MIN_WEIGHTS = 1 << 16  # below that, rounding costs more than it saves


class Int16Matrix(NamedTuple):
    """A matrix in the layout of `int16.multiply`. Each row has a scale for each stretch of its columns."""

    words: Tensor  # int32 [stretches, panels of rows, pairs of columns, LANES]
    scales: Tensor  # fp32 [stretches, panels of rows, LANES]
    rows: int


def _int16_is_faster(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS and only_avx2()


def to_int16(matrix: Tensor) -> Int16Matrix:
    """Round an fp32 matrix, which may have any strides."""
    rows, columns = matrix.shape
    stretches = max(1, ceil_div(columns, int16.STRETCH))
    panels = ceil_div(rows, LANES)
    pairs = max(1, ceil_div(columns, 2 * stretches))
    scales = torch.empty(stretches, panels, LANES)
    words = torch.empty(stretches, panels, pairs, LANES, dtype=torch.int32)
    scratch = torch.empty(torch.get_num_threads(), int16.STRETCH * LANES)
    row_bytes, column_bytes = (stride * matrix.itemsize for stride in matrix.stride())
    layout = (matrix.data_ptr(), rows, columns, row_bytes, column_bytes)
    int16.round_rows(layout, words.numpy(), scales.numpy(), scratch.numpy())
    return Int16Matrix(words, scales, rows)


def multiply(left: Int16Matrix, right: Int16Matrix) -> Tensor:
    """Return left @ right.T, in fp32."""
    output = torch.empty(left.words.shape[1] * LANES, right.words.shape[1] * LANES)
    arrays = [tensor.numpy() for tensor in (left.words, left.scales, right.words, right.scales, output)]
    int16.multiply(*arrays, torch.get_num_threads())
    return output[: left.rows, : right.rows].contiguous()


class _TrainedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return multiply(to_int16(inputs), to_int16(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        inputs_need_it, weight_needs_it = context.needs_input_grad
        inputs_gradient = multiply(to_int16(gradient), to_int16(weight.T)) if inputs_need_it else None
        weight_gradient = multiply(to_int16(gradient.T), to_int16(inputs.T)) if weight_needs_it else None
        return inputs_gradient, weight_gradient


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Int16Matrix, transposed: Int16Matrix) -> Tensor:
        context.transposed = transposed
        return multiply(to_int16(inputs), weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return multiply(to_int16(gradient), context.transposed), None, None


def _apply_to_rows(product: type[torch.autograd.Function], inputs: Tensor, *weights: Tensor | Int16Matrix) -> Tensor:
    output = product.apply(inputs.float().reshape(-1, inputs.shape[-1]), *weights)
    return output.view(*inputs.shape[:-1], output.shape[1])


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return inputs @ weight.T + bias."""
    if not _int16_is_faster(weight):
        return functional.linear(inputs, weight, bias)
    output = _apply_to_rows(_TrainedProduct, inputs, weight)
    return output if bias is None else output + bias


def frozen_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Return `linear` for a weight that is not trained, and so is rounded only once."""
    if not _int16_is_faster(weight):
        return partial(functional.linear, weight=weight)
    rounded = to_int16(weight)
    transposed = to_int16(weight.T)
    return lambda inputs: _apply_to_rows(_FrozenProduct, inputs, rounded, transposed)
