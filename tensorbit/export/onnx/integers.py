"""Export ONNX whose integers stay integers, in ONNX Runtime's own operators."""

from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tensorbit.compress.inventory import take_inventory
from tensorbit.export.conversion import Conversion
from tensorbit.export.onnx import floats
from tensorbit.export.onnx.graph import FILE, OnnxRunner, OutputsDiffer, encoder_modality, write_graph
from tensorbit.export.staging import config_and_tokenizer_files, staged
from tensorbit.formats.store import Store
from tensorbit.models.network import Network
from tensorbit.number_formats import INT8_ROWS
from tensorbit.quantized import Quantized
from tensorbit.targets import ONNX

TOLERANCE = 0.1  # of the largest output, since ONNX Runtime rounds each layer's inputs to 8 bits
GRAPH_BYTES = 100_000  # of the nodes outside the layers
INT8_INPUTS = 4  # MatMulNBits' `accuracy_level`


def check(store: Store) -> int:
    """The modules that follow an embedder's pooling go into the graph too, in fp32."""
    encoder_modality(store)
    modules = [safetensors.torch.load(read()) for name, read in store.files.items() if name.endswith(".safetensors")]
    return GRAPH_BYTES + sum(
        torch.float32.itemsize * weight.numel() for module in modules for weight in module.values()
    )


def export(store: Store, folder: Path, documents: dict[str, bytes]) -> list[str]:
    encoder_modality(store)
    network = Network(store)
    conversion = Conversion(store, ONNX, take_inventory(network).tables)
    if not conversion.storage:
        return floats.export(store, folder, documents)

    def exported_module(name: str, module: nn.Module, by_rows: bool) -> nn.Module | None:
        sources = network.sources.get(f"{name}.weight", ())
        if len(sources) != 1 or sources[0] not in conversion.storage:
            return None
        if type(module) is nn.Linear:
            linear = _IntegerLinear(conversion, sources[0], module.bias)
            return _RowScaledLinear(linear) if by_rows and linear.has_row_scales else linear
        if type(module) is nn.Embedding:
            return _IntegerEmbedding(conversion, sources[0])
        return None

    notes = conversion.notes()
    with staged(folder, config_and_tokenizer_files(store) | documents) as staging:
        try:
            write_graph(store, staging / FILE, partial(exported_module, by_rows=True), TOLERANCE)
        except OutputsDiffer:
            write_graph(store, staging / FILE, partial(exported_module, by_rows=False), TOLERANCE)
            notes.append("This model is too sensitive for ONNX Runtime's fastest product, so it takes a slower one.")
    return notes


def read_back(file: Path, store: Store, threads: int) -> OnnxRunner:
    return OnnxRunner(file, encoder_modality(store), threads)


class _Integers(nn.Module):
    """A matrix as both operators take it: unsigned codes, the first of two in the low bits of a byte."""

    codes: Tensor  # uint8 [rows, groups, bytes]
    scales: Tensor  # [rows, groups]
    factors: Tensor | None

    def __init__(self, conversion: Conversion, name: str) -> None:
        super().__init__()
        storage = conversion.storage[name]
        self.rows, self.columns = conversion.store.entries[name].matrix
        self.bits = storage.number_format.bits
        self.group_size = storage.number_format.group_size
        matrix = Quantized.stacked([rows for rows, _ in conversion.rows(name)])
        padded = np.pad(matrix.levels, ((0, 0), (0, -self.columns % self.group_size)))
        codes: np.ndarray = padded.view(np.uint8) + np.uint8(2 ** (self.bits - 1))  # which wraps around, as it should
        if self.bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        factors = conversion.factors(name)
        self.register_buffer("codes", torch.from_numpy(codes).view(self.rows, -1, self.group_size * self.bits // 8))
        self.register_buffer("scales", torch.from_numpy(matrix.scales))
        self.register_buffer("factors", None if (factors == 1).all() else torch.from_numpy(factors))

    def times_factors(self, values: Tensor) -> Tensor:
        return values if self.factors is None else values * self.factors


class _IntegerLinear(_Integers):
    def __init__(self, conversion: Conversion, name: str, bias: Tensor | None) -> None:
        super().__init__(conversion, name)
        self.bias = bias

    @property
    def has_row_scales(self) -> bool:
        """Whether it is as the solver leaves INT8_ROWS. Distillation moves the scales of a row apart."""
        if self.bits != INT8_ROWS.bits or not (self.scales == self.scales[:, :1]).all():
            return False
        return bool(self.int8_levels().short().abs().max() <= INT8_ROWS.usable_levels[-1])

    def int8_levels(self) -> Tensor:
        return (self.codes.flatten(1)[:, : self.columns].short() - 128).to(torch.int8)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            (self.times_factors(inputs), self.codes, self.scales),
            {
                "K": self.columns,
                "N": self.rows,
                "bits": self.bits,
                "block_size": self.group_size,
                "accuracy_level": INT8_INPUTS,
            },
            dtype=inputs.dtype,
            shape=(*inputs.shape[:-1], self.rows),
            version=1,
        )
        return outputs if self.bias is None else outputs + self.bias


class _RowScaledLinear(nn.Module):
    """The product of ONNX Runtime's own dynamic int8, which is about twice as fast as MatMulNBits."""

    levels: Tensor  # int8 [columns, rows]
    scales: Tensor  # [rows]
    factors: Tensor | None

    def __init__(self, linear: _IntegerLinear) -> None:
        super().__init__()
        self.register_buffer("levels", linear.int8_levels().T.contiguous())
        self.register_buffer("scales", linear.scales[:, 0].clone())
        self.register_buffer("factors", linear.factors)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        scaled = inputs if self.factors is None else inputs * self.factors
        no_zero_points = None
        return torch.onnx.ops.symbolic(
            "com.microsoft::DynamicQuantizeMatMul",
            (scaled, self.levels, self.scales, no_zero_points, self.bias),
            dtype=inputs.dtype,
            shape=(*inputs.shape[:-1], len(self.scales)),
            version=1,
        )


class _IntegerEmbedding(_Integers):
    def __init__(self, conversion: Conversion, name: str) -> None:
        super().__init__(conversion, name)
        self.codes = self.codes.flatten(1)

    def forward(self, tokens: Tensor) -> Tensor:
        padded = torch.onnx.ops.symbolic(
            "com.microsoft::GatherBlockQuantized",
            (self.codes, tokens, self.scales),
            {"bits": self.bits, "block_size": self.group_size, "gather_axis": 0, "quantize_axis": 1},
            dtype=self.scales.dtype,
            shape=(*tokens.shape, self.scales.shape[1] * self.group_size),
            version=1,
        )
        return self.times_factors(padded[..., : self.columns])
