"""Dense products, at the precision that each use needs and the speed that the hardware offers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional


@cache
def _cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature)) and torch.backends.mkldnn.is_available()


def only_avx2() -> bool:
    return _cpu_has("avx2") and not _cpu_has("avx512_f")


def rough_dtype(device: torch.device) -> torch.dtype:
    """The type for products whose rounding is far below the pruning error: bf16 where it is native."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else _cpu_has("avx512_bf16")
    return torch.bfloat16 if native else torch.float32


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, multiplied in the weight's type and returned in fp32."""
    if weight.dtype != torch.float32:
        narrow = inputs.to(weight.dtype)
        widens = type(narrow) is Tensor and not (narrow.is_cpu or narrow.requires_grad or weight.requires_grad)
        if widens and narrow.ndim == 2:  # a GPU writes its fp32 sums as they are, which saves a kernel
            out = torch.mm(narrow, weight.T, out_dtype=torch.float32)
        else:
            out = functional.linear(narrow, weight).float()
        return out if bias is None else out + bias
    if _onednn(inputs, weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)


def _onednn(inputs: Tensor, weight: Tensor) -> bool:
    """On AMD processors, MKL leaves AVX-512 unused and is slow on a few tokens. oneDNN has no gradient here."""
    plain = type(inputs) is Tensor and inputs.is_cpu and not (inputs.requires_grad or weight.requires_grad)
    few = 8 <= len(inputs) <= 64 and weight.numel() >= 1 << 19 and weight.is_contiguous() and _cpu_has("avx2")
    return plain and (few or (inputs.numel() >= 1 << 16 and _cpu_has("avx512_f")))


def prepared(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`linear`, for a weight that meets many small batches. oneDNN would otherwise rearrange it for each."""
    if not (type(weight) is Tensor and weight.is_cpu and _cpu_has("avx512_f")):
        return partial(linear, weight=weight, bias=bias)
    packed, dtype = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None), weight.dtype

    def product(inputs: Tensor) -> Tensor:
        out = torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), packed, None, "none", [], "").float()
        return out if bias is None else out + bias

    return product


def measured_flops(
    device: torch.device, dtype: torch.dtype, product: Callable[..., Tensor] = functional.linear
) -> float:
    """Operations a second, in a large product."""
    width, times = 1024 if device.type == "cpu" else 8192, []
    matrix = torch.ones(width, width, dtype=dtype, device=device)
    for _ in range(4):
        began = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * width**3 / min(times)


def transposed(matrix: Tensor) -> Tensor:
    """An operand for `linear`. Only oneDNN needs a copy."""
    return matrix.T.contiguous() if _onednn(matrix, matrix) else matrix.T


def add_gram(gram: Tensor, columns: Tensor) -> None:
    """Add columns @ columns.T to the lower triangle of `gram`, in strips that skip most of the rest."""
    width = max(96, -(-len(gram) // 12))
    for start in range(0, len(gram), width):
        stop = start + width
        gram[start:stop, :stop] += linear(columns[start:stop], columns[:stop])


def mirror(lower: Tensor) -> Tensor:
    """Complete a symmetric matrix from its lower triangle, in place."""
    return lower.tril_().add_(lower.tril(-1).T)


@contextmanager
def tf32() -> Iterator[None]:
    """Let a GPU round the inputs of products to TF32. Sums over many tokens bear it; factorisations do not."""
    previous, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous
