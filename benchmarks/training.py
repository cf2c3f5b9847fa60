"""training.py THREADS MODEL_FOLDER CONTAINER: tokens a second of our step and of a plain one, which take turns."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

from benchmarks.synthetic import plan_of
from tensorbit.compress.distill.process_group import Team
from tensorbit.compress.distill.trainer import Trainer
from tensorbit.formats.opening import open_store
from tensorbit.machine import every_page_kept
from tensorbit.stages.loading import open_network

ROUNDS = 5

threads, source, container = sys.argv[1:]
torch.set_num_threads(int(threads))
windows = torch.randint(1000, (2, 512))
networks = [open_network(open_store(Path(path)), "cpu") for path in (container, source)]
trainer, precision = (
    Trainer(*networks, plan_of(networks[0].store), windows, Team(torch.device("cpu")), False),
    networks[0].precision,
)
student = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
teacher = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=precision)
student.get_input_embeddings().requires_grad_(False)
optimizer = torch.optim.AdamW([x for x in student.parameters() if x.requires_grad], 1e-5, fused=True)


def plain() -> None:
    """In torch's best type for this processor, with the same weights frozen. It keeps no mask."""
    with torch.no_grad():
        target = teacher(windows, use_cache=False).logits.float().log_softmax(-1)
    with torch.autocast("cpu", precision, enabled=precision != torch.float32):
        logits = student(windows, use_cache=False).logits
    torch.nn.functional.kl_div(logits.float().log_softmax(-1), target, log_target=True, reduction="sum").backward()
    optimizer.step()
    optimizer.zero_grad()


times: list[list[float]] = [[], []]
with every_page_kept():
    for step in range(1 + ROUNDS):
        for own, work in zip(times, (lambda step=step: trainer.step(windows, 1e-4, step), plain), strict=True):
            began = time.perf_counter()
            work()
            own.append(time.perf_counter() - began)
print(json.dumps([windows.numel() / statistics.median(own[1:]) for own in times]))
