"""Export an encoder or an image classifier as ONNX, and check it. Importing this needs the `onnx` extra."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from tensorbit.data.encoded import padded
from tensorbit.data.images import blank_images
from tensorbit.errors import TensorbitError, first_line
from tensorbit.export.staging import staged
from tensorbit.formats.store import Store
from tensorbit.models.modality import Embeddings, Modality, modality_of
from tensorbit.models.skeleton import build_skeleton, plain_model

TOLERANCE = 1e-3  # of the outputs' size
ONE_FILE = 1_900_000_000  # bytes of weights, under protobuf's limit


class _MatMul(nn.Module):
    """TensorRT wants a constant [inputs, outputs] as the second operand, sparse along its inputs."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.T.contiguous(), False), linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight if self.bias is None else inputs @ self.weight + self.bias


class _Graph(nn.Module):
    def __init__(self, model: Any, modality: Modality, names: list[str]) -> None:
        super().__init__()
        self.model, self.modality, self.names = model, modality, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        output = self.model(**dict(zip(self.names, inputs, strict=True)))
        if isinstance(self.modality, Embeddings):
            return self.modality.pooling(output.last_hidden_state, inputs[1]), output.last_hidden_state
        return (output.logits,)


def _samples(store: Store, modality: Modality, lengths: list[int]) -> dict[str, Tensor]:
    random = np.random.default_rng(0)
    if type(modality) is Modality:
        shape = len(lengths), *blank_images(store).shape[1:]
        return modality.arguments(torch.from_numpy(random.normal(size=shape)).float())
    rows: Any = [(random.integers(5, 50, length), np.arange(length) > 2) for length in lengths]
    return modality.arguments(torch.from_numpy(padded(rows)))


def export_onnx(store: Store, folder: Path, card: str) -> None:
    modality = modality_of(store, build_skeleton(store))
    if modality.causal:
        raise TensorbitError(f"{store.path} is a language model, and ONNX is for encoders and ViT. Use --format hf.")
    with staged(folder, store, card) as staging:
        traced, checked = _samples(store, modality, [7, 5]), _samples(store, modality, [12, 3, 9])
        graph, file = _Graph(plain_model(store), modality, list(traced)).eval(), staging / "model.onnx"
        wanted = graph(*checked.values())
        for name, module in list(graph.named_modules()):
            if type(module) is nn.Linear:
                graph.set_submodule(name, _MatMul(module))
        _write(graph, traced, file, 4 * sum(entry.count for entry in store.entries.values()) > ONE_FILE)
        _require_zeros(store, file)
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        found = session.run(None, {name: value.numpy() for name, value in checked.items()})
        if not np.abs(found[0] - wanted[0].numpy()).max() <= TOLERANCE * max(1, wanted[0].abs().max()):
            raise TensorbitError("ONNX Runtime's outputs differ from transformers', so nothing is written.")


def _write(graph: _Graph, samples: dict[str, Tensor], file: Path, large: bool) -> None:
    axes = tuple({0: "batch"} if x.ndim == 4 else {0: "batch", 1: "length"} for x in samples.values())
    outputs = ["sentence_embedding", "last_hidden_state"] if isinstance(graph.modality, Embeddings) else ["logits"]
    options: Any = {"input_names": graph.names, "output_names": outputs, "external_data": large, "verbose": False}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(graph, tuple(samples.values()), dynamic_shapes=(axes,), **options)
    except torch.onnx.OnnxExporterError as error:
        raise TensorbitError(
            f"torch cannot export this architecture: {first_line(error.__cause__ or error)}"
        ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # which holds this machine's paths
    program.save(file, external_data=large)


def _require_zeros(store: Store, file: Path) -> None:
    patterns = [entry.pattern for entry in store.entries.values() if entry.pattern]
    graph, sparse = onnx.load(file).graph, 0
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if patterns and node.op_type in ("MatMul", "Gemm") and node.input[1] in constants:
            (n, m), weight = patterns[0], onnx.numpy_helper.to_array(constants[node.input[1]])
            sparse += len(weight) % m == 0 and (weight.reshape(-1, m, weight.shape[-1]) != 0).sum(1).max() <= n
    if sparse < len(patterns):
        raise TensorbitError(
            f"Only {sparse} of {len(patterns)} pruned matrices are so in the graph. Nothing is written."
        )
