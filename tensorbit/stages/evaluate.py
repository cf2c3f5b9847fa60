"""Compare the pruned model with the dense one on the held-out windows."""

import math
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

from tensorbit.artifacts import write_json
from tensorbit.formats.arrays import load_array
from tensorbit.formats.container import Container
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.task import Task


def run(task: Task) -> list[Path]:
    network, windows = task.network(Container(task.input("model") / "model.tbm"), exact=True), task.windows()
    streamer = Streamer(network, windows)
    finals = torch.from_numpy(load_array(task.input("baseline") / "final.part")), streamer.through("evaluate")
    sums: Counter[str] = Counter()
    with network.loaded(OUTSIDE):  # the head is never pruned, so it serves both
        for index, window in enumerate(windows):
            dense, pruned = (streamer.logits(index, final[index]) for final in finals)
            if network.vision:
                sums.update(_compare(dense[None], pruned[None], None))
            else:
                for rows in zip(dense[:-1].split(256), pruned[:-1].split(256), window[1:].split(256), strict=True):
                    sums.update(_compare(*rows))
    quality = {name: sums[name] / sums["count"] for name in ("kl_divergence", "top1_agreement")}
    if not network.vision:
        quality |= {
            f"{side}_perplexity": math.exp(min(sums[side] / sums["count"], 700)) for side in ("dense", "pruned")
        }
    speed = task.record("baseline", "speed.json")["tokens_per_second"]
    write_json(task.out / "quality.json", {**quality, "dense_tokens_per_second": speed})
    return [task.out / "quality.json"]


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
