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
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
from tensorbit.matmul import linear
from tensorbit.pattern import SPAN
from tensorbit.runtime.engine import replay
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.model import Model
from tensorbit.runtime.text import Text
from tensorbit.stages.loading import load_tensor, open_network

TOLERANCE = 1e-3  # of the logits' range
ROUNDED_TOLERANCE = 0.1  # likewise, with 8-bit inputs and a 16-bit cache. `_check_products` is the strict test.
PRODUCT_TOLERANCE = 1e-4
CHECKED_ROWS = 4096
ADVICE = "Do not run this file with tb-run; `tensorbit export` still gives its weights."
COMPARED = 16  # generated positions


@torch.no_grad()
def smoke(
    container: Path, record: Path, prompt: str, max_tokens: int, device: str, threads: int, windows: Path | None = None
) -> None:
    """`windows` holds a vision model's images."""
    reference = open_network(Container(container), device, exact=True)
    reference.load_on_demand()
    results = []
    for place in _devices(device, container):
        model = Model(open_runnable(container), place, threads)
        _check_products(model._store, choose_device(place).torch(), threads)
        results.append(
            _classify(load_tensor(windows)[:1], model, reference)
            if windows
            else _generate(prompt, max_tokens, model, reference)
        )
    write_json(record, results[0])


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


def _generate(text: str, max_tokens: int, model: Model, reference: Any) -> dict[str, Any]:
    vocabulary = model._vocabulary
    chat = bool(vocabulary.turn)
    prompt = model._encode(text, chat)
    generation = Generation(
        prompt, max_tokens, model._engine.context, ends=model._ends(chat), text=Text(vocabulary, prompt)
    )
    following = model._complete(generation).tokens[len(prompt) :][:COMPARED]
    ours = replay(model._engine, prompt, following)
    whole = torch.tensor([prompt + following], device=reference.device)
    theirs = reference.model(whole, use_cache=False).logits[0, len(prompt) - 1 :]
    return {
        "prompt": text,
        "chat": chat,
        "text": "".join(piece.text for piece in generation.pieces),
        "logit_error": _disagreement(ours, theirs.cpu().numpy(), model._store),
    }


def _classify(pixels: torch.Tensor, model: Any, reference: Any) -> dict[str, Any]:
    ours, theirs = model._engine.classify(pixels[0]), reference.model(pixels.to(reference.device)).logits[0]
    return {
        "prompt": "The first evaluation image shows: ",
        "text": reference.model.config.id2label[int(ours.argmax())],
        "logit_error": _disagreement(ours, theirs.cpu().numpy(), model._store),
    }


def _disagreement(ours: np.ndarray, theirs: np.ndarray, store: Store) -> float:
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        raise TensorbitError("The smoke test failed: the pruned model's logits are not finite. Raise `damping`.")
    error = float(np.abs(ours - theirs).max() / max(np.ptp(theirs), 1e-30))
    if error > (ROUNDED_TOLERANCE if any(entry.bits for entry in store.entries.values()) else TOLERANCE):
        raise TensorbitError(
            f"The smoke test failed: the runtime's logits differ from transformers' by {error:.1e} of their "
            f"range. {ADVICE}"
        )
    return error
