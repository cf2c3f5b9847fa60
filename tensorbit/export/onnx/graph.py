"""Trace a model into an ONNX graph, and hold ONNX Runtime's outputs against transformers'."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from tensorbit.data.encoder_inputs import padded
from tensorbit.data.images import blank_images
from tensorbit.errors import TensorbitError, first_line
from tensorbit.formats.store import Store
from tensorbit.models import tasks
from tensorbit.models.modality import Embeddings, Modality, modality_of
from tensorbit.models.skeleton import build_skeleton, plain_model

FILE = "model.onnx"
FLOAT_TOLERANCE = 1e-3  # of the largest output
MAX_INLINE_BYTES = 1_900_000_000  # of weights in the graph's own file, under protobuf's limit
# The lengths of a batch's texts. The check has another shape than the trace, so a fixed axis shows.
TRACED_LENGTHS = [7, 5]
CHECKED_LENGTHS = [12, 3, 9]


class OutputsDiffer(TensorbitError):
    """The graph does not compute what the model does."""


class MatMul(nn.Module):
    """A linear layer as TensorRT wants it: the second operand is a constant [inputs, outputs]."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(linear.weight.T.contiguous(), requires_grad=False)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = inputs @ self.weight
        return outputs if self.bias is None else outputs + self.bias


class _Graph(nn.Module):
    """A transformers model with positional inputs and plain outputs, which torch can export."""

    def __init__(self, model: nn.Module, modality: Modality, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.modality = modality
        self.input_names = input_names

    @property
    def output_names(self) -> list[str]:
        return ["sentence_embedding", "last_hidden_state"] if isinstance(self.modality, Embeddings) else ["logits"]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        arguments = dict(zip(self.input_names, inputs, strict=True))
        output = self.model(**arguments)
        if isinstance(self.modality, Embeddings):
            embedding = self.modality.pooling(output.last_hidden_state, arguments["attention_mask"])
            return embedding, output.last_hidden_state
        return (output.logits,)


class OnnxRunner:
    """An exported graph in ONNX Runtime, which takes and gives what our own runtime does."""

    def __init__(self, file: Path, modality: Modality, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        self.modality = modality

    def predict(self, samples: Tensor) -> np.ndarray:
        inputs = {name: value.numpy() for name, value in self.modality.arguments(samples).items()}
        output = self.session.run(None, inputs)[0]
        if isinstance(self.modality, Embeddings):  # the graph has pooled it
            return output
        return self.modality.rows(SimpleNamespace(logits=torch.from_numpy(output)), samples).numpy()


def encoder_modality(store: Store) -> Modality:
    modality = modality_of(store, build_skeleton(store))
    if modality.causal:
        raise TensorbitError(
            f"{store.source_name or store.path} is a language model, and ONNX is for encoders and ViT. "
            "Use gguf or compressed-tensors, or `tensorbit export --format hf`."
        )
    return modality


def write_graph(
    store: Store, file: Path, exported_module: Callable[[str, nn.Module], nn.Module | None], tolerance: float
) -> None:
    """`exported_module` gives what stands in the graph for a named module of the model, or None for the usual."""
    modality = encoder_modality(store)
    traced_inputs = _random_inputs(store, modality, TRACED_LENGTHS)
    checked_inputs = _random_inputs(store, modality, CHECKED_LENGTHS)
    model = plain_model(store)
    graph = _Graph(model, modality, list(traced_inputs)).eval()
    expected = graph(*checked_inputs.values())[0].numpy()
    for name, module in list(model.named_modules()):
        if (exported := exported_module(name, module)) is not None:
            model.set_submodule(name, exported)
        elif type(module) is nn.Linear:
            model.set_submodule(name, MatMul(module))
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    _write(graph, traced_inputs, file, external_data=weight_bytes > MAX_INLINE_BYTES)
    _require_same_outputs(file, checked_inputs, expected, tolerance)


def _random_inputs(store: Store, modality: Modality, lengths: list[int]) -> dict[str, Tensor]:
    """Make a batch with a text of each length, or with as many images."""
    generator = np.random.default_rng(0)
    if modality.task == tasks.IMAGES:
        shape = len(lengths), *blank_images(store).shape[1:]
        return modality.arguments(torch.from_numpy(generator.normal(size=shape)).float())
    texts = []
    for length in lengths:
        token_ids = generator.integers(5, 50, length).tolist()  # in any vocabulary, past its first special tokens
        token_types = [0, 0, 0] + [1] * (length - 3)
        texts.append((token_ids, token_types))
    return modality.arguments(torch.from_numpy(padded(texts)))


def _write(graph: _Graph, inputs: dict[str, Tensor], file: Path, external_data: bool) -> None:
    axes = {0: "batch"} if graph.modality.task == tasks.IMAGES else {0: "batch", 1: "length"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                tuple(inputs.values()),
                dynamic_shapes=(tuple(dict(axes) for _ in inputs),),
                input_names=graph.input_names,
                output_names=graph.output_names,
                external_data=external_data,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise TensorbitError(f"torch cannot export this architecture: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # which holds this machine's paths
    program.save(file, external_data=external_data)


def _require_same_outputs(file: Path, inputs: dict[str, Tensor], expected: np.ndarray, tolerance: float) -> None:
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    actual = session.run(None, {name: value.numpy() for name, value in inputs.items()})[0]
    allowed = tolerance * max(1, np.abs(expected).max())
    if not np.abs(actual - expected).max() <= allowed:  # NaN fails it too
        raise OutputsDiffer("ONNX Runtime's outputs differ from transformers', so nothing is written.")
