"""Open a compressed model in the runtime that serves it, so that its rounded inputs and its KV cache are judged too."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tensorbit.encodings.integer import TWO_OF_FOUR
from tensorbit.encodings.nm import runs_expanded
from tensorbit.errors import TensorbitError
from tensorbit.machine import free_memory
from tensorbit.models.network import Network
from tensorbit.progress import track
from tensorbit.runtime.engine import Engine, SequenceInput
from tensorbit.runtime.runner import Runner

HEADROOM = 1.3  # times the stored weights


class Predictor(Protocol):
    """Runs a model that writes no text: our own `Runner`, or another runtime."""

    def predict(self, samples: Tensor) -> np.ndarray: ...


def open_runtime(network: Network, threads: int) -> Runner | None:
    """Return the runtime of a network's file, on its device, or None where torch's products must stand in for it."""
    store = network.store
    if store.is_export or store.is_decoded or not _fits(network) or _is_slow_for_nothing(network):
        return None
    return Runner(store, network.device.type, threads)


def judge_name(network: Network, runner: Predictor | None) -> str:
    """Return "runtime", "exported", "streamed", "simulated", or "equivalent" if streaming gives the same result."""
    if isinstance(runner, Runner):
        return "runtime"
    if runner or network.store.is_export:
        return "exported"
    if network.store.has_superblocks:
        return "simulated"
    return "equivalent" if _fits(network) and not _has_integers(network) else "streamed"


def _has_integers(network: Network) -> bool:
    return any(entry.bits for entry in network.store.entries.values())


def _fits(network: Network) -> bool:
    """Return whether the packed weights fit in memory, beside the dense model's embedding and head in fp32."""
    store = network.store
    on_gpu = network.device.type == "cuda"
    free = torch.cuda.mem_get_info(network.device)[0] if on_gpu else free_memory()
    weights = sum(store.stored_bytes(name) for name in store.entries)
    if not on_gpu:
        weights += sum(entry.dense_bytes for entry in store.entries.values() if runs_expanded(entry))
    tables = 2 * torch.float32.itemsize * max(entry.count for entry in store.entries.values())
    return HEADROOM * weights + tables < free


def _is_slow_for_nothing(network: Network) -> bool:
    """Return whether the runtime would only take longer to compute what torch does.

    It rounds no input of a matrix of floats. On a batch, only the CPU's kernel for 2:4 keeps up with torch.
    """
    entries = network.store.entries
    matrices = [entries[name] for name in {name for layer in network.block_layers() for name in layer.sources}]
    if _has_integers(network):
        return False
    quick = (TWO_OF_FOUR,) if network.device.type == "cpu" else (TWO_OF_FOUR, None)
    return any(entry.pattern not in quick for entry in matrices)


def window_logits(runner: Runner, network: Network, windows: Tensor) -> Iterator[Tensor]:
    """Yield each window's logits, [tokens, vocabulary], on the network's device."""
    for window in track(windows.tolist(), "evaluate"):
        yield _finite(_prefill(runner.engine, window), network).to(network.device)


def _prefill(engine: Engine, tokens: list[int]) -> np.ndarray:
    cache = engine.cache(len(tokens))
    pieces = []
    for start in range(0, len(tokens), engine.batch):
        batch = tokens[start : start + engine.batch]
        (logits,) = engine.step([SequenceInput(cache, batch, len(batch))])
        pieces.append(logits.copy())
    return np.concatenate(pieces)


def predictions(runner: Predictor, network: Network, samples: Tensor, batches: list[slice]) -> Tensor:
    """Return the rows of output of a model that writes no text."""
    trimmed = network.modality.trimmed
    rows = [runner.predict(trimmed(samples[batch])) for batch in track(batches, "evaluate")]
    return _finite(np.concatenate(rows), network)


def _finite(outputs: np.ndarray, network: Network) -> Tensor:
    if not np.isfinite(outputs).all():
        network.require_finite()
        raise TensorbitError("The model's outputs hold NaN or infinity. Check that it runs in transformers.")
    return torch.from_numpy(outputs)
