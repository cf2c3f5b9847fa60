"""Export ONNX with every weight in fp32, and each pruned matrix as TensorRT wants it."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from tensorbit.errors import TensorbitError
from tensorbit.export.onnx.graph import FILE, FLOAT_TOLERANCE, encoder_modality, write_graph
from tensorbit.export.staging import config_and_tokenizer_files, staged
from tensorbit.formats.store import Store
from tensorbit.pattern import Pattern


def check(store: Store) -> int:
    encoder_modality(store)
    return 0


def export(store: Store, folder: Path, documents: dict[str, bytes]) -> list[str]:
    with staged(folder, config_and_tokenizer_files(store) | documents) as staging:
        write_graph(store, staging / FILE, lambda name, module: None, FLOAT_TOLERANCE)
        _require_sparse_weights(store, staging / FILE)
    return []


def _require_sparse_weights(store: Store, file: Path) -> None:
    """The graph must multiply by as many sparse constants as the model has pruned matrices."""
    patterns = Counter(entry.pattern for entry in store.entries.values() if entry.pattern)
    if not patterns:
        return
    graph = onnx.load(file).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    operands = [node.input[1] for node in graph.node if node.op_type in ("MatMul", "Gemm")]
    sparse: Counter[Pattern] = Counter()
    for name in operands:
        if name in constants:
            weight = onnx.numpy_helper.to_array(constants[name])
            sparse.update(pattern for pattern in patterns if _has_pattern(weight, pattern))
    for pattern, count in patterns.items():
        if sparse[pattern] < count:
            raise TensorbitError(
                f"Only {sparse[pattern]} of {count} pruned matrices are so in the graph. Nothing is written."
            )


def _has_pattern(weight: np.ndarray, pattern: Pattern) -> bool:
    """`weight` is [inputs, outputs]."""
    if len(weight) % pattern.m:
        return False
    groups = weight.reshape(-1, pattern.m, weight.shape[-1])
    return bool(np.count_nonzero(groups, axis=1).max() <= pattern.n)
