"""How far a model's predictions are from the dense model's, on held-out samples."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from tensorbit.evaluate.agreement import MEASURES
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer

ROWS = 256  # of logits at a time


def divergence(
    dense: Streamer, dense_final: Tensor, compressed: Streamer, labels: Sequence[int] = ()
) -> dict[str, float]:
    """`dense_final` is the output of the dense model's last block."""
    final, modality = compressed.through("evaluate"), dense.network.modality
    with dense.network.loaded(OUTSIDE), compressed.network.loaded(OUTSIDE):
        pairs = ((dense.logits(i, dense_final[i]), compressed.logits(i, final[i])) for i in range(len(final)))
        if not modality.causal:
            theirs, ours = (torch.cat(rows).cpu() for rows in zip(*pairs, strict=True))
            return MEASURES[modality.task](theirs, ours, torch.tensor(labels))
        sums: Counter[str] = Counter()
        for window, (theirs, ours) in zip(dense.inputs, pairs, strict=True):
            for rows in zip(theirs[:-1].split(ROWS), ours[:-1].split(ROWS), window[1:].split(ROWS), strict=True):
                sums.update(_compare(*rows))
    found = {name: sums[name] / sums["count"] for name in ("kl_divergence", "top1_agreement")}
    return found | {
        f"{side}_perplexity": math.exp(min(sums[side] / sums["count"], 700)) for side in ("dense", "pruned")
    }


def _compare(dense: Tensor, pruned: Tensor, labels: Tensor) -> dict[str, float]:
    dense, pruned = dense.log_softmax(-1), pruned.log_softmax(-1)
    sums = {
        "count": float(len(dense)),
        "kl_divergence": (dense.exp() * (dense - pruned)).sum().item(),
        "top1_agreement": (dense.argmax(-1) == pruned.argmax(-1)).sum().item(),
    }
    for side, values in (("dense", dense), ("pruned", pruned)):
        sums[side] = -values.gather(1, labels.to(values.device)[:, None]).sum().item()
    return sums
