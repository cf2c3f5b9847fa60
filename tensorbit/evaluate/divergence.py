"""Measure how far a model's predictions are from the dense model's, on held-out samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorbit.evaluate.agreement import agreement
from tensorbit.evaluate.results import Quality
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer

CHUNK_ROWS = 256  # of logits at a time
MAX_LOSS = 700  # its exponential still fits in a float


@dataclass
class _Sums:
    """Running sums over the predicted tokens."""

    tokens: int = 0
    kl_divergence: float = 0.0
    top1_matches: float = 0.0
    dense_loss: float = 0.0
    compressed_loss: float = 0.0

    def add(self, dense_logits: Tensor, compressed_logits: Tensor, targets: Tensor) -> None:
        dense = dense_logits.log_softmax(-1)
        compressed = compressed_logits.log_softmax(-1)
        targets = targets.to(dense.device)[:, None]
        self.tokens += len(targets)
        self.kl_divergence += (dense.exp() * (dense - compressed)).sum().item()
        self.top1_matches += (dense.argmax(-1) == compressed.argmax(-1)).sum().item()
        self.dense_loss -= dense.gather(1, targets).sum().item()
        self.compressed_loss -= compressed.gather(1, targets).sum().item()


def divergence(dense: Streamer, dense_final: Tensor, compressed: Streamer, labels: Sequence[int] = ()) -> Quality:
    """Run the compressed model and compare it. `dense_final` is the output of the dense model's last block."""
    return compare_finals(dense, dense_final, compressed, compressed.through("evaluate"), labels)


def compare_finals(
    dense: Streamer, dense_final: Tensor, compressed: Streamer, compressed_final: Tensor, labels: Sequence[int] = ()
) -> Quality:
    """Compare two models from the outputs of their last blocks."""
    modality = dense.network.modality
    samples = range(len(compressed_final))
    with dense.network.loaded(OUTSIDE), compressed.network.loaded(OUTSIDE):
        # Generators, since the logits of all windows would not fit in memory.
        dense_logits = (dense.logits(index, dense_final[index]) for index in samples)
        compressed_logits = (compressed.logits(index, compressed_final[index]) for index in samples)
        if modality.causal:
            return _compare_next_tokens(dense.inputs, dense_logits, compressed_logits)
        dense_rows = torch.cat(list(dense_logits)).cpu()
        compressed_rows = torch.cat(list(compressed_logits)).cpu()
        return agreement(modality.task, dense_rows, compressed_rows, torch.tensor(labels))


def _compare_next_tokens(
    windows: Tensor, dense_logits: Iterable[Tensor], compressed_logits: Iterable[Tensor]
) -> Quality:
    sums = _Sums()
    for window, dense, compressed in zip(windows, dense_logits, compressed_logits, strict=True):
        targets = window[1:]
        for start in range(0, len(targets), CHUNK_ROWS):
            rows = slice(start, min(start + CHUNK_ROWS, len(targets)))
            sums.add(dense[rows], compressed[rows], targets[rows])
    return Quality(
        kl_divergence=sums.kl_divergence / sums.tokens,
        top1_agreement=sums.top1_matches / sums.tokens,
        dense_perplexity=math.exp(min(sums.dense_loss / sums.tokens, MAX_LOSS)),
        pruned_perplexity=math.exp(min(sums.compressed_loss / sums.tokens, MAX_LOSS)),
    )
