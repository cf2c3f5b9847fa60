"""training.py THREADS MODEL_FOLDER CONTAINER: tokens a second of our step and of a plain one, which take turns."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

from benchmarks.synthetic import forms_of
from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.compress.distill.trainer import Trainer
from tensorbit.formats.opening import open_store
from tensorbit.machine import every_page_kept
from tensorbit.stages.loading import open_network

ROUNDS = 5

threads, source, container = sys.argv[1:]
torch.set_num_threads(int(threads))
windows = torch.randint(1000, (2, 512))
compressed = open_network(open_store(Path(container)), "cpu")
dense = open_network(open_store(Path(source)), "cpu")
trainer = Trainer(compressed, dense, forms_of(compressed.store), windows, ProcessGroup(torch.device("cpu")))
precision = compressed.precision
student = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
teacher = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=precision)
student.get_input_embeddings().requires_grad_(False)
optimizer = torch.optim.AdamW([weight for weight in student.parameters() if weight.requires_grad], 1e-5, fused=True)


def plain_step() -> None:
    """Train in torch's best type for this processor, with the same weights frozen, and with no mask."""
    with torch.no_grad():
        target = teacher(windows, use_cache=False).logits.float().log_softmax(-1)
    with torch.autocast("cpu", precision, enabled=precision != torch.float32):
        logits = student(windows, use_cache=False).logits
    torch.nn.functional.kl_div(logits.float().log_softmax(-1), target, log_target=True, reduction="sum").backward()
    optimizer.step()
    optimizer.zero_grad()


trainer_seconds = []
plain_seconds = []
with every_page_kept():
    for step in range(1 + ROUNDS):  # the first warms up
        began = time.perf_counter()
        trainer.step(windows, 1e-4, step)
        between = time.perf_counter()
        plain_step()
        trainer_seconds.append(between - began)
        plain_seconds.append(time.perf_counter() - between)
print(json.dumps([windows.numel() / statistics.median(seconds[1:]) for seconds in (trainer_seconds, plain_seconds)]))
