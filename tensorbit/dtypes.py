"""Tensor types. numpy has no bf16, so its arrays hold the raw bits as int16."""

from typing import Any, NamedTuple

import numpy as np

from tensorbit.pattern import Array


class DType(NamedTuple):
    """What each library calls a type."""

    safetensors: str
    numpy: str
    torch: str
    infinity: int = 0  # the bits of +inf; a magnitude at or above them is not finite


DTYPES = {
    "bf16": DType("BF16", "<i2", "bfloat16", 0x7F80),
    "fp16": DType("F16", "<f2", "float16", 0x7C00),
    "fp32": DType("F32", "<f4", "float32", 0x7F800000),
    "fp8": DType("F8_E4M3", "u1", "float8_e4m3fn"),  # only in a source, which formats/widened.py reads
    "fp8_e5m2": DType("F8_E5M2", "u1", "float8_e5m2"),
    "fp64": DType("F64", "<f8", "float64"),
    "int8": DType("I8", "i1", "int8"),
    "int16": DType("I16", "<i2", "int16"),
    "int32": DType("I32", "<i4", "int32"),
    "int64": DType("I64", "<i8", "int64"),
    "uint8": DType("U8", "u1", "uint8"),
    "uint32": DType("U32", "<u4", "uint32"),
    "bool": DType("BOOL", "u1", "bool"),
}
PACKABLE = ("bf16", "fp16", "fp32")  # the types that can be pruned and quantized
BF16_MAX = float.fromhex("0x1.fep127")


def itemsize(dtype: str) -> int:
    return np.dtype(DTYPES[dtype].numpy).itemsize


def torch_dtype(dtype: str) -> Any:
    import torch

    return getattr(torch, DTYPES[dtype].torch)


def bits(array: Array) -> Array:
    """View a numpy array or a torch tensor as integers of the same width."""
    name = f"int{8 * array.itemsize}"
    if isinstance(array, np.ndarray):
        return array.view(name)
    import torch

    return array.view(getattr(torch, name))


def decode(array: np.ndarray, dtype: str) -> np.ndarray:
    """Stored values as numbers that numpy can compute with, without loss."""
    if dtype == "bf16":
        return (array.astype(np.int32) << 16).view(np.float32)
    return array.astype(np.float32) if dtype == "fp16" else array


def narrow(array: Array, dtype: str) -> Array:
    """The bits of the nearest values of a type, from fp32. Nothing overflows to infinity."""
    if not isinstance(array, np.ndarray):
        import torch

        largest = torch.finfo(torch_dtype(dtype)).max
        return bits(array.clamp(-largest, largest).to(torch_dtype(dtype)))
    if dtype == "bf16":
        raw = array.clip(-BF16_MAX, BF16_MAX).view(np.uint32)
        lowest_kept_bit = (raw >> 16) & 1  # a tie rounds to even
        return ((raw + 0x7FFF + lowest_kept_bit) >> 16).astype(np.uint16).view(np.int16)
    limit = np.finfo(DTYPES[dtype].numpy).max
    return bits(array.clip(-limit, limit).astype(DTYPES[dtype].numpy))


def to_stored(array: Array, dtype: str) -> np.ndarray:
    """The nearest values of a type, from fp32, as a store gives them."""
    return to_numpy(narrow(array, dtype)).view(DTYPES[dtype].numpy)


def to_torch(array: Array, dtype: str) -> Array:
    """View stored values or their bits as a torch tensor of `dtype`."""
    import torch

    return torch.as_tensor(array).view(torch_dtype(dtype))


def to_numpy(array: Array) -> np.ndarray:
    """The bits of an array or a tensor, in host memory."""
    return array if isinstance(array, np.ndarray) else bits(array.detach().contiguous()).cpu().numpy()
