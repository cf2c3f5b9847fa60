"""Compare the pruned model with the dense one on the held-out windows."""

import math
from collections import Counter
from pathlib import Path

from torch import Tensor

from tensorbit.artifacts import read_json, write_json
from tensorbit.formats.container import Container
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer
from tensorbit.stages.loading import load_tensor, open_network


def evaluate(container: Path, windows: Path, final: Path, speed: Path, quality: Path, device: str) -> None:
    network, tokens = open_network(Container(container), device, exact=True), load_tensor(windows)
    streamer = Streamer(network, tokens)
    finals = load_tensor(final), streamer.through("evaluate")
    sums: Counter[str] = Counter()
    with network.loaded(OUTSIDE):  # the head is never pruned, so it serves both
        for index, window in enumerate(tokens):
            dense, pruned = (streamer.logits(index, last[index]) for last in finals)
            if network.vision:
                sums.update(_compare(dense[None], pruned[None], None))
            else:
                for rows in zip(dense[:-1].split(256), pruned[:-1].split(256), window[1:].split(256), strict=True):
                    sums.update(_compare(*rows))
    found = {name: sums[name] / sums["count"] for name in ("kl_divergence", "top1_agreement")}
    if not network.vision:
        found |= {f"{side}_perplexity": math.exp(min(sums[side] / sums["count"], 700)) for side in ("dense", "pruned")}
    write_json(quality, {**found, "dense_tokens_per_second": read_json(speed)["tokens_per_second"]})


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
