"""Dense products, at the precision that each use needs and the speed that the hardware offers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.pattern import ceil_div

ROUGH_PRODUCTS = 1 << 22  # multiplications


@cache
def _cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature)) and torch.backends.mkldnn.is_available()


def only_avx2() -> bool:
    return _cpu_has("avx2") and not _cpu_has("avx512_f")


def rough_dtype(device: torch.device) -> torch.dtype:
    """The type for products whose rounding is far below the pruning error: bf16 where it is native."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else _cpu_has("avx512_bf16")
    return torch.bfloat16 if native else torch.float32


def _is_plain(tensor: Tensor) -> bool:
    """Subclasses, such as sharded tensors, may lack the special operators below."""
    return type(tensor) is Tensor


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, multiplied in the weight's type and returned in fp32."""
    if weight.dtype != torch.float32:
        out = _narrow_linear(inputs.to(weight.dtype), weight)
        return out if bias is None else out + bias
    if _prefers_onednn(inputs, weight):
        return _onednn_linear(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def _narrow_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    needs_gradient = inputs.requires_grad or weight.requires_grad
    if _is_plain(inputs) and inputs.ndim == 2 and not inputs.is_cpu and not needs_gradient:
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)  # a GPU writes its fp32 sums, which saves a kernel
    return functional.linear(inputs, weight).float()


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _prefers_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """On AMD processors, MKL leaves AVX-512 unused and is slow on a few tokens. oneDNN has no gradient here."""
    if not _is_plain(inputs) or not inputs.is_cpu or inputs.requires_grad or weight.requires_grad:
        return False
    few_tokens = 8 <= len(inputs) <= 64 and weight.numel() >= 1 << 19 and weight.is_contiguous()
    many_inputs = inputs.numel() >= 1 << 16
    return (few_tokens and _cpu_has("avx2")) or (many_inputs and _cpu_has("avx512_f"))


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in fp32, for a correction that need not be exact. A small one is not worth narrowing."""
    if len(left) * right.numel() < ROUGH_PRODUCTS:
        return left.float() @ right.float()
    dtype = rough_dtype(left.device)
    return (left.to(dtype) @ right.to(dtype)).float()


def prepared(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`linear`, for a weight that meets many small batches. oneDNN would otherwise rearrange it for each."""
    if not (_is_plain(weight) and weight.is_cpu and _cpu_has("avx512_f")):
        return partial(linear, weight=weight, bias=bias)
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
    dtype = weight.dtype  # so that the closure does not keep the weight alive

    def product(inputs: Tensor) -> Tensor:
        out = _onednn_linear(inputs.to(dtype), reordered, None).float()
        return out if bias is None else out + bias

    return product


def measured_flops(
    device: torch.device, dtype: torch.dtype, product: Callable[..., Tensor] = functional.linear
) -> float:
    """Time a large product, and return its operations a second."""
    width = 1024 if device.type == "cpu" else 8192
    times = []
    matrix = torch.ones(width, width, dtype=dtype, device=device)
    for _ in range(4):
        began = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * width**3 / min(times)


def transposed(matrix: Tensor) -> Tensor:
    """Transpose an operand for `linear`. Only oneDNN needs a copy."""
    return matrix.T.contiguous() if _prefers_onednn(matrix, matrix) else matrix.T


def add_gram(gram: Tensor, columns: Tensor) -> None:
    """Add columns @ columns.T to the lower triangle of `gram`, in bands that skip most of the rest."""
    width = max(96, ceil_div(len(gram), 12))
    for start in range(0, len(gram), width):
        stop = start + width
        gram[start:stop, :stop] += linear(columns[start:stop], columns[:stop])


def mirror(lower: Tensor) -> Tensor:
    """Complete a symmetric matrix from its lower triangle, in place."""
    return lower.tril_().add_(lower.tril(-1).T)


@contextmanager
def tf32() -> Iterator[None]:
    """Let a GPU round the inputs of products to TF32. Sums over many tokens bear it; factorisations do not."""
    previous = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous
