"""Run model.tbm as a user would, and hold its logits against transformers' on the same weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorbit.artifacts import write_json
from tensorbit.cpu.dots import GROUP
from tensorbit.devices import choose_device
from tensorbit.dtypes import to_torch
from tensorbit.encodings import Integer
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.container import Container
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
from tensorbit.machine import free_memory
from tensorbit.matmul import linear
from tensorbit.models import tasks
from tensorbit.models.modality import Modality
from tensorbit.models.skeleton import plain_model
from tensorbit.pattern import SPAN
from tensorbit.runtime.engine import replay
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.text import Text
from tensorbit.stages.loading import load_tensor, open_network

TOLERANCE = 1e-3  # of the logits' range
GPU_TOLERANCE = 0.03  # likewise, with sparse tensor cores, whose inputs have 16 bits
ROUNDED_TOLERANCE = 0.1  # likewise, with 8-bit inputs and a 16-bit cache. `_check_products` is the strict test.
PRODUCT_TOLERANCE = 1e-4
CHECKED_ROWS = 4096
ADVICE = "Do not run this file with tb-run; `tensorbit export` still gives its weights."
PLAIN_BYTES = 10  # for each weight: as stored, in fp32, and the runtime's own
COMPARED = 16  # generated positions


@torch.no_grad()
def smoke(
    container: Path, record: Path, prompt: str, max_tokens: int, device: str, threads: int, windows: Path | None = None
) -> None:
    """`windows` holds the samples of a model that writes no text."""
    network, results = open_network(Container(container), "cpu", exact=True), []
    plain = PLAIN_BYTES * sum(entry.count for entry in network.store.entries.values()) < free_memory()
    if not plain:
        say("The model is too large for plain transformers, so the smoke test streams its reference.")
        network.load_on_demand()
    reference = plain_model(network.store) if plain else network.model
    for place in _devices(device, container):
        model = Runner(open_runnable(container), place, threads)
        _check_products(model.store, choose_device(place).torch(), threads)
        results.append(
            _predict(load_tensor(windows)[[0, -1]], model, network.modality, reference)
            if windows
            else _generate(prompt, max_tokens, model, reference)
        )
        if (error := results[-1]["logit_error"]) > _tolerance(model.store, place):
            raise TensorbitError(
                f"The smoke test failed: the runtime's logits differ from transformers' by {error:.1e} of their "
                f"range. {ADVICE}"
            )
    write_json(record, results[0] | {"reference": "transformers" if plain else "streamed"})


def _devices(wanted: str, path: Path) -> list[str]:
    """The CPU, which tb-run uses unless told otherwise; and the run's GPU, if the model fits it."""
    device = choose_device(wanted).torch()
    fits = device.type == "cuda" and 1.3 * path.stat().st_size < torch.cuda.mem_get_info(device)[0]
    return ["cpu", "cuda"] if fits else ["cpu"]


def _check_products(store: Store, device: torch.device, threads: int) -> None:
    """Each matrix of integers, on inputs that its rounding leaves exact. One wrong scale or position shows."""
    random = torch.Generator().manual_seed(0)
    for name, entry in store.entries.items():
        if isinstance(encoded := entry.bits and store.encoded(name).to(device), Integer):
            rows, columns = entry.matrix
            levels = torch.randint(-127, 128, (GROUP + 1, columns), generator=random)  # a batch, and a lone token
            levels[:, ::SPAN] = 127
            inputs = levels.to(device) / to_torch(encoded.blobs["factors"], "bf16")[:columns].float()
            ours = encoded.product(0, rows, threads)(inputs)
            for first in range(0, rows, CHECKED_ROWS):
                theirs = linear(inputs, encoded.exact(first, min(first + CHECKED_ROWS, rows)))
                wrong = (ours[:, first : first + CHECKED_ROWS] - theirs).abs().amax(0)
                if not (wrong <= PRODUCT_TOLERANCE * theirs.abs().amax(0)).all():
                    raise TensorbitError(f"The smoke test failed: the runtime multiplies {name} wrongly. {ADVICE}")


def _generate(text: str, max_tokens: int, model: Runner, reference: Any) -> dict[str, Any]:
    vocabulary = model.vocabulary
    chat = bool(vocabulary.turn)
    prompt = model.encode(text, chat)
    generation = Generation(
        prompt, max_tokens, model.engine.context, ends=model.ends(chat), text=Text(vocabulary, prompt)
    )
    following = model.complete(generation).tokens[len(prompt) :][:COMPARED]
    ours = replay(model.engine, prompt, following)
    theirs = _logits(reference, prompt + following, len(prompt) - 1)
    return {
        "prompt": text,
        "chat": chat,
        "text": "".join(piece.text for piece in generation.pieces),
        "logit_error": _disagreement(ours, theirs),
    }


def _logits(reference: Any, tokens: list[int], first: int) -> np.ndarray:
    """From position `first` on. LongRoPE gives a position other logits once the text is past its original context."""
    rope = getattr(reference.config.get_text_config(), "rope_parameters", None) or {}
    short = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else len(tokens)
    logits = reference(torch.tensor([tokens]), use_cache=False).logits[0]
    if first < short < len(tokens):
        logits[:short] = reference(torch.tensor([tokens[:short]]), use_cache=False).logits[0]
    return logits[first:].numpy()


def _predict(samples: torch.Tensor, model: Any, modality: Modality, reference: Any) -> dict[str, Any]:
    ours, theirs = model.engine.predict(samples), modality.rows(reference(**modality.arguments(samples)), samples)
    labels, real = reference.config.id2label, modality.real(samples)
    prompt, count = "The first evaluation image shows: ", 1
    if real is not None:
        prompt = f"{model.encoder.vocabulary.tokenizer.decode(samples[0, real[0], 0].tolist())[:200]!r} gives: "
        count = int(real[0].sum()) if modality.task == tasks.TOKENS else 1
    numbers = modality.task in (tasks.EMBEDDINGS, tasks.SCORES)
    shown = [f"{x:.3f}" for x in ours[0, :6]] if numbers else [labels[int(x)] for x in ours[:count].argmax(1)]
    return {"prompt": prompt, "text": " ".join(shown), "logit_error": _disagreement(ours, theirs.numpy())}


def _disagreement(ours: np.ndarray, theirs: np.ndarray) -> float:
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        raise TensorbitError("The smoke test failed: the pruned model's logits are not finite. Raise `damping`.")
    return float(np.abs(ours - theirs).max() / max(np.ptp(theirs), 1.0 if theirs.shape[1] <= 2 else 1e-30))


def _tolerance(store: Store, device: str) -> float:
    if any(entry.bits for entry in store.entries.values()):
        return ROUNDED_TOLERANCE
    return TOLERANCE if device == "cpu" else GPU_TOLERANCE
