"""divergence.py SOURCE_FOLDER MODEL_FOLDER TEXT WINDOWS [TEXT WINDOWS ...], with transformers alone, in fp32.

For each text it prints the KL divergence from the source, on every second one of that many evenly spread windows.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

LENGTH = 512

source_folder, model_folder, *texts = sys.argv[1:]
source = transformers.AutoModelForCausalLM.from_pretrained(source_folder, dtype=torch.float32)
model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(source_folder)


@torch.inference_mode()
def divergence(window: torch.Tensor) -> float:
    wanted = source(window[None]).logits[0].log_softmax(-1)
    found = model(window[None]).logits[0].log_softmax(-1)
    return torch.nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True).item()


scores = []
for file, count in zip(texts[::2], map(int, texts[1::2]), strict=True):
    tokens = torch.tensor(tokenizer.encode(Path(file).read_text("utf-8"), add_special_tokens=False))
    windows = tokens.unfold(0, LENGTH, LENGTH)
    chosen = torch.linspace(0, len(windows) - 1, count).long()[::2]
    scores.append(sum(map(divergence, windows[chosen])) / len(chosen))
print(json.dumps(scores))
