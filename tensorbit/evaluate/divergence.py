"""How far a model's predictions are from the dense model's, on held-out windows or images."""

import math
from collections import Counter

from torch import Tensor

from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer

ROWS = 256  # of logits at a time


def divergence(dense: Streamer, dense_final: Tensor, compressed: Streamer) -> dict[str, float]:
    """`dense_final` is the output of the dense model's last block."""
    final, vision = compressed.through("evaluate"), dense.network.vision
    sums: Counter[str] = Counter()
    with dense.network.loaded(OUTSIDE), compressed.network.loaded(OUTSIDE):
        for index, window in enumerate(dense.inputs):
            theirs, ours = dense.logits(index, dense_final[index]), compressed.logits(index, final[index])
            if vision:
                sums.update(_compare(theirs[None], ours[None], None))
            else:
                for rows in zip(theirs[:-1].split(ROWS), ours[:-1].split(ROWS), window[1:].split(ROWS), strict=True):
                    sums.update(_compare(*rows))
    found = {name: sums[name] / sums["count"] for name in ("kl_divergence", "top1_agreement")}
    if not vision:
        found |= {f"{side}_perplexity": math.exp(min(sums[side] / sums["count"], 700)) for side in ("dense", "pruned")}
    return found


def _compare(dense: Tensor, pruned: Tensor, labels: Tensor | None) -> dict[str, float]:
    dense, pruned = dense.log_softmax(-1), pruned.log_softmax(-1)
    sums = {
        "count": float(len(dense)),
        "kl_divergence": (dense.exp() * (dense - pruned)).sum().item(),
        "top1_agreement": (dense.argmax(-1) == pruned.argmax(-1)).sum().item(),
    }
    if labels is not None:
        for side, values in (("dense", dense), ("pruned", pruned)):
            sums[side] = -values.gather(1, labels.to(values.device)[:, None]).sum().item()
    return sums
