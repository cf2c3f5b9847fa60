"""perplexity.py MODEL_FOLDER TEXT WINDOWS [TEXT WINDOWS ...], with transformers alone, in fp32."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

LENGTH = 512

folder, *texts = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
scores = []
for file, count in zip(texts[::2], map(int, texts[1::2]), strict=True):
    tokens = tokenizer.encode(Path(file).read_text("utf-8"), add_special_tokens=False)
    total = 0.0
    for start in np.linspace(0, len(tokens) // LENGTH - 1, count).astype(int) * LENGTH:
        window = torch.tensor(tokens[start : start + LENGTH])
        with torch.inference_mode():
            total += torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:]).item()
    scores.append(math.exp(total / count))
print(json.dumps(scores))
