"""Run model.tbm as a user would, and hold its logits against transformers' on the same weights."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tensorbit.cpu.input_records import GROUP
from tensorbit.devices import choose_device
from tensorbit.dtypes import to_torch
from tensorbit.encodings import Integer
from tensorbit.errors import TensorbitError, say
from tensorbit.evaluate.results import SmokeResult
from tensorbit.formats.container import Container
from tensorbit.formats.opening import open_runnable
from tensorbit.formats.store import Store
from tensorbit.machine import free_memory, release_freed_pages
from tensorbit.matmul import linear
from tensorbit.models import tasks
from tensorbit.models.network import Network
from tensorbit.models.skeleton import plain_model
from tensorbit.pattern import STRIP
from tensorbit.pipeline.judging import SmokeSettings
from tensorbit.runtime.engine import replay
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.generic import GenericEngine
from tensorbit.runtime.runner import Runner
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_windows, open_network

# These three are shares of the logits' range.
TOLERANCE = 1e-3
GPU_TOLERANCE = 0.03  # the inputs of sparse tensor cores have 16 bits
ROUNDED_TOLERANCE = 0.1  # the inputs have 8 bits and the cache 16, so `_check_products` is the strict test

PRODUCT_TOLERANCE = 1e-4  # of a row's largest output
CHECKED_ROWS = 4096  # of a matrix at a time
LARGEST_INPUT = 127  # the runtime rounds each strip of inputs to int8
COMPARED_TOKENS = 16  # of those that are generated
BYTES_PER_WEIGHT = 10  # at most, while plain transformers loads the model in fp32
MOST_REFERENCE_BYTES = 5 << 30  # or this short stage would set a run's peak memory
GPU_HEADROOM = 1.3  # times the file's size
SHOWN_CHARACTERS = 200  # of an encoder's text
SHOWN_VALUES = 6  # of an embedding
ADVICE = "Do not run this file with tb-run; `tensorbit export` still gives its weights."


class Trial(NamedTuple):
    """What the runtime gave on one device."""

    result: SmokeResult  # whose logit_error is still to be found
    logits: np.ndarray
    expected_of: Callable[[PreTrainedModel], np.ndarray]


@torch.no_grad()
def smoke(job: JobContext[SmokeSettings]) -> None:
    """The runtime is closed before the reference is loaded, so that memory never holds both."""
    container = job.input("model", "model.tbm")
    network = open_network(Container(container), "cpu", exact=True)
    trials = {device: _trial(job, network, device) for device in _devices(job.settings.device, container)}
    gc.collect()
    release_freed_pages()

    weights = sum(entry.count for entry in network.store.entries.values())
    fits_memory = BYTES_PER_WEIGHT * weights < min(free_memory(), MOST_REFERENCE_BYTES)
    if fits_memory:
        reference = plain_model(network.store)
    else:
        say("The model is too large for plain transformers, so the smoke test streams its reference.")
        network.load_on_demand()
        reference = network.model
    errors = {device: _checked_error(trial, reference, network, device) for device, trial in trials.items()}
    result = trials["cpu"].result.replace(logit_error=errors["cpu"])
    result.replace(reference="transformers" if fits_memory else "streamed").write(job.output / "smoke.json")


def _trial(job: JobContext[SmokeSettings], network: Network, device: str) -> Trial:
    model = Runner(open_runnable(network.store.path), device, job.threads)
    _check_products(model.store, choose_device(device).torch(), job.threads)
    if job.has("windows"):  # the samples of a model that writes no text
        return _predict(load_windows(job)[[0, -1]], model, network)
    return _generate(job.settings.prompt, job.settings.max_tokens, model, network)


def _checked_error(trial: Trial, reference: PreTrainedModel, network: Network, device: str) -> float:
    tolerance = _tolerance(network.store, device)
    # Rounded inputs may tip a router, which gives that one token other experts, and quite other logits.
    may_tip = tolerance > TOLERANCE and any(layer.routed for layer in network.block_layers())
    error = _logit_error(trial.logits, trial.expected_of(reference), over_rows=np.median if may_tip else np.max)
    if error > tolerance:
        raise TensorbitError(
            f"The smoke test failed: the runtime's logits differ from transformers' by {error:.1e} "
            f"of their range. {ADVICE}"
        )
    return error


def _devices(run_device: str, container: Path) -> list[str]:
    """Test on the CPU, which tb-run uses unless told otherwise, and on the run's GPU if the model fits it."""
    device = choose_device(run_device).torch()
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if GPU_HEADROOM * container.stat().st_size < free_bytes:
            return ["cpu", "cuda"]
    return ["cpu"]


def _tolerance(store: Store, device: str) -> float:
    if any(entry.bits for entry in store.entries.values()):
        return ROUNDED_TOLERANCE
    return TOLERANCE if device == "cpu" else GPU_TOLERANCE


def _check_products(store: Store, device: torch.device, threads: int) -> None:
    """Multiply each matrix of integers by inputs that rounding leaves exact, so one wrong scale or position shows."""
    generator = torch.Generator().manual_seed(0)
    for name, entry in store.entries.items():
        if not entry.bits:
            continue
        encoded = store.encoded(name).to(device)
        if not isinstance(encoded, Integer):
            continue
        rows, columns = entry.matrix
        tokens = GROUP + 1  # a batch, and a lone token
        levels = torch.randint(-LARGEST_INPUT, LARGEST_INPUT + 1, (tokens, columns), generator=generator)
        levels[:, ::STRIP] = LARGEST_INPUT  # so each strip's scale is 1
        factors = to_torch(encoded.blobs["factors"], "bf16")[:columns].float()
        inputs = levels.to(device) / factors
        actual = encoded.product(0, rows, threads)(inputs)
        for start in range(0, rows, CHECKED_ROWS):
            stop = min(start + CHECKED_ROWS, rows)
            expected = linear(inputs, encoded.exact(start, stop))
            errors = (actual[:, start:stop] - expected).abs().amax(0)
            if not (errors <= PRODUCT_TOLERANCE * expected.abs().amax(0)).all():
                raise TensorbitError(f"The smoke test failed: the runtime multiplies {name} wrongly. {ADVICE}")


def _generate(prompt: str, max_tokens: int, model: Runner, network: Network) -> Trial:
    chat = bool(model.vocabulary.turn)
    prompt_tokens = model.encode(prompt, chat)
    text = model.detokenizer(prompt_tokens, chat)
    generation = Generation(prompt_tokens, max_tokens, model.engine.context, ends=model.ends(chat), text=text)
    generated = model.complete(generation).tokens[len(prompt_tokens) :]
    is_causal = getattr(network.model.config, "is_causal", True)  # or later tokens change the earlier ones' states
    compared = generated[:COMPARED_TOKENS] if is_causal else []
    written = "".join(piece.text for piece in generation.pieces)
    return Trial(
        SmokeResult(prompt=prompt, chat=chat, text=written, logit_error=0),
        replay(model.engine, prompt_tokens, compared),
        partial(_reference_logits, tokens=prompt_tokens + compared, start=len(prompt_tokens) - 1),
    )


def _reference_logits(reference: PreTrainedModel, tokens: list[int], start: int) -> np.ndarray:
    """Return the logits from position `start` on, as they are when a text grows by a token at a time."""
    logits = reference(torch.tensor([tokens]), use_cache=False).logits[0]
    rope = getattr(reference.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # LongRoPE gives a position other logits once the text is past its original context.
        context = rope["original_max_position_embeddings"]
        if start < context < len(tokens):
            logits[:context] = reference(torch.tensor([tokens[:context]]), use_cache=False).logits[0]
    return logits[start:].numpy()


def _predict(samples: Tensor, model: Runner, network: Network) -> Trial:
    """The outputs for all samples, with a description of those for the first."""
    assert isinstance(model.engine, GenericEngine)
    modality = network.modality
    actual = model.engine.predict(samples)

    def expected_of(reference: PreTrainedModel) -> np.ndarray:
        return modality.rows(reference(**modality.arguments(samples)), samples).numpy()

    unpadded = modality.token_mask(samples)
    if unpadded is None:
        token_ids = []
        prompt = "The first evaluation image shows: "
    else:
        token_ids = samples[0, unpadded[0], 0].tolist()
        document = model.encoder.vocabulary.tokenizer.decode(token_ids)
        prompt = f"{document[:SHOWN_CHARACTERS]!r} gives: "

    if modality.task in (tasks.EMBEDDINGS, tasks.SCORES):
        shown = [f"{value:.3f}" for value in actual[0, :SHOWN_VALUES]]
    elif modality.multi_label:
        shown = [network.model.config.id2label[int(label)] for label in np.flatnonzero(actual[0] > 0)] or ["no label"]
    else:
        rows = len(token_ids) if modality.task == tasks.TOKENS else 1
        shown = [network.model.config.id2label[int(label)] for label in actual[:rows].argmax(1)]
    return Trial(SmokeResult(prompt=prompt, text=" ".join(shown), logit_error=0), actual, expected_of)


def _logit_error(actual: np.ndarray, expected: np.ndarray, over_rows: Callable[[np.ndarray], float]) -> float:
    """Return the largest or the median of the rows' largest differences, as a share of the logits' range."""
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        raise TensorbitError("The smoke test failed: the pruned model's logits are not finite. Raise `damping`.")
    least_range = 1.0 if expected.shape[1] <= 2 else 1e-30  # one or two logits may be nearly equal by chance
    return float(over_rows(np.abs(actual - expected).max(1)) / max(np.ptp(expected), least_range))
