"""Measure how far a model's predictions are from the dense model's, on held-out samples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tensorbit.data.searches import Searches
from tensorbit.evaluate.agreement import agreement
from tensorbit.evaluate.llama_cpp import is_for_llama_cpp
from tensorbit.evaluate.results import Quality, Retrieval, Stretch
from tensorbit.evaluate.retrieval import retrieval
from tensorbit.evaluate.shipped import Predictor, judge_name, predictions, window_logits
from tensorbit.models.modality import Modality
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.models.streaming import Streamer
from tensorbit.runtime.runner import Runner

STRETCH_TOKENS = 64  # are scored at a time, and are the samples from which comparisons take their errors
MAX_LOSS = 700  # its exponential still fits in a float
JACKKNIFE_GROUPS = 32


@dataclass
class _Sums:
    """Running sums over the predicted tokens."""

    tokens: int = 0
    kl_divergence: float = 0.0
    top1_matches: float = 0.0
    dense_loss: float = 0.0
    compressed_loss: float = 0.0

    def add(self, dense_logits: Tensor, compressed_logits: Tensor, targets: Tensor) -> float:
        """Returns these tokens' mean KL divergence."""
        dense = dense_logits.log_softmax(-1)
        compressed = compressed_logits.log_softmax(-1)
        targets = targets.to(dense.device)[:, None]
        self.tokens += len(targets)
        kl_divergence = (dense.exp() * (dense - compressed)).sum().item()
        self.kl_divergence += kl_divergence
        self.top1_matches += (dense.argmax(-1) == compressed.argmax(-1)).sum().item()
        self.dense_loss -= dense.gather(1, targets).sum().item()
        self.compressed_loss -= compressed.gather(1, targets).sum().item()
        return kl_divergence / len(targets)


def divergence(
    dense: Streamer,
    dense_final: Tensor,
    compressed: Network,
    runner: Predictor | None,
    labels: Sequence[int] = (),
    kinds: Sequence[str] = (),
) -> Quality:
    """Run the compressed model in its `runner`, or without one a block at a time, and compare it.

    `dense_final` is the output of the dense model's last block. `kinds` names the kind of text of each window.
    """
    judged_by = judge_name(compressed, runner)
    outputs: Iterable[Tensor]
    if runner is None:
        streamer = Streamer(compressed, dense.inputs)
        outputs = _exact_outputs(streamer, streamer.through("evaluate"))
    elif compressed.modality.causal:
        assert isinstance(runner, Runner)
        outputs = window_logits(runner, compressed, dense.inputs)
    else:
        outputs = [predictions(runner, compressed, dense.inputs, dense.batches)]
    modality = dense.network.modality
    with dense.network.loaded(OUTSIDE):
        dense_outputs = _outputs(dense, dense_final)
        if modality.causal:
            # llama.cpp's rounding of the inputs spoils the prediction after a text's first token, whatever the file.
            # No chat uses it, and llama-perplexity leaves it out too.
            unscored = 1 if is_for_llama_cpp(compressed.store) and dense.inputs.shape[1] > 2 else 0
            quality = _compare_next_tokens(dense.inputs, dense_outputs, outputs, kinds, unscored)
        else:
            quality = _compare_samples(modality, list(dense_outputs), _joined(outputs), labels)
    return quality.replace(judged_by=judged_by)


def _exact_outputs(streamer: Streamer, final: Tensor) -> Iterator[Tensor]:
    """Logits in bf16 would add about 0.001 to the KL divergence."""
    streamer.network.precision = torch.float32
    with streamer.network.loaded(OUTSIDE):
        yield from _outputs(streamer, final)


def search_quality(found: Searches, dense: Network, compressed: Network, runner: Predictor | None) -> Retrieval:
    samples = torch.from_numpy(found.samples)
    return retrieval(found.searches, _all_outputs(dense, None, samples), _all_outputs(compressed, runner, samples))


def _all_outputs(network: Network, runner: Predictor | None, samples: Tensor) -> Tensor:
    streamer = Streamer(network, samples)
    if runner:
        return predictions(runner, network, samples, streamer.batches)
    final = streamer.through("search")
    with network.loaded(OUTSIDE):
        return _joined(streamer.head(samples[batch], final[batch]) for batch in streamer.batches)


def compare_finals(
    dense: Streamer, dense_final: Tensor, compressed: Streamer, compressed_final: Tensor, labels: Sequence[int] = ()
) -> Quality:
    """Compare two models from the outputs of their last blocks."""
    modality = dense.network.modality
    dense_outputs = _outputs(dense, dense_final)
    compressed_outputs = _outputs(compressed, compressed_final)
    with dense.network.loaded(OUTSIDE), compressed.network.loaded(OUTSIDE):
        if modality.causal:
            return _compare_next_tokens(dense.inputs, dense_outputs, compressed_outputs)
        return agreement(modality, _joined(dense_outputs), _joined(compressed_outputs), torch.tensor(labels))


def _outputs(streamer: Streamer, final: Tensor) -> Iterator[Tensor]:
    """Yield each sample's rows in turn, since the logits of all windows would not fit. OUTSIDE must be loaded."""
    for index in range(len(final)):
        yield streamer.logits(index, final[index])


def _joined(outputs: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(outputs)).cpu()


def _compare_next_tokens(
    windows: Tensor,
    dense_logits: Iterable[Tensor],
    compressed_logits: Iterable[Tensor],
    kinds: Sequence[str] = (),
    unscored: int = 0,
) -> Quality:
    """The first `unscored` predictions of each window are left out."""
    sums = _Sums()
    window_kls = []
    stretches = []
    for index, (window, dense, compressed) in enumerate(zip(windows, dense_logits, compressed_logits, strict=True)):
        targets = window[1:]
        before = sums.kl_divergence
        for start in range(0, len(targets), STRETCH_TOKENS):
            rows = slice(max(start, unscored), min(start + STRETCH_TOKENS, len(targets)))
            kl = sums.add(dense[rows], compressed[rows], targets[rows])
            stretches.append(Stretch(kinds[index] if kinds else "", rows.stop - rows.start, kl))
        window_kls.append((sums.kl_divergence - before) / (len(targets) - unscored))
    quality = Quality(
        kl_divergence=sums.kl_divergence / sums.tokens,
        kl_error=_standard_error(window_kls),
        top1_agreement=sums.top1_matches / sums.tokens,
        dense_perplexity=math.exp(min(sums.dense_loss / sums.tokens, MAX_LOSS)),
        pruned_perplexity=math.exp(min(sums.compressed_loss / sums.tokens, MAX_LOSS)),
        stretches=stretches,
    )
    if not kinds:
        return quality
    of_kind = {kind: [kl for kl, own in zip(window_kls, kinds, strict=True) if own == kind] for kind in kinds}
    return quality.replace(kl_by_kind={kind: float(np.mean(kls)) for kind, kls in of_kind.items()})


def _compare_samples(
    modality: Modality, dense_outputs: list[Tensor], compressed: Tensor, labels: Sequence[int]
) -> Quality:
    """Compare models that write no text. The KL's error is a jackknife's, which leaves out each group in turn.

    A sample's own KL would not do: it has any number of rows, and an embedding's depends on the other samples.
    """
    dense = _joined(dense_outputs)
    quality = agreement(modality, dense, compressed, torch.tensor(labels))
    groups = min(JACKKNIFE_GROUPS, len(dense_outputs))
    if groups < 2:
        return quality
    group_of_row = torch.cat([torch.full((len(rows),), index % groups) for index, rows in enumerate(dense_outputs)])
    partial_kls = []
    for group in range(groups):
        kept = group_of_row != group
        partial_kls.append(agreement(modality, dense[kept], compressed[kept], torch.tensor(())).kl_divergence)
    return quality.replace(kl_error=float(np.std(partial_kls)) * math.sqrt(groups - 1))


def _standard_error(values: list[float]) -> float | None:
    """Return the standard error of the mean, which one value does not give."""
    if len(values) < 2:
        return None
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))
