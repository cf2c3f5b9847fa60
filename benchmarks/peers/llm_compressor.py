"""Prune with llm-compressor, in its own environment: llm_compressor.py METHOD MODEL TOKENS.npy OUTPUT."""

import sys

import numpy as np
import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning import SparseGPTModifier, WandaPruningModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

method, folder, tokens_file, output = sys.argv[1:]
tokens = np.load(tokens_file)
# As Tensorbit does, it multiplies in bf16 where the processor has that, and otherwise in fp32.
dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
save = type(model).save_pretrained  # the plain one: llm-compressor wraps the instance's
modifier = {"SparseGPT": SparseGPTModifier, "Wanda": WandaPruningModifier}[method]
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": tokens.tolist(), "attention_mask": np.ones_like(tokens).tolist()}),
    recipe=modifier(sparsity=0.5, mask_structure="2:4", targets=["Linear"], ignore=["re:.*lm_head"]),
    max_seq_length=tokens.shape[1],
    num_calibration_samples=len(tokens),
    shuffle_calibration_samples=False,
)
save(model.to(torch.bfloat16), output)
tokenizer.save_pretrained(output)
