"""One real model, from the Hub to text. distilgpt2 has only six blocks."""

from pydoc_data.topics import topics

import pytest
import tiny
import torch
import transformers

import tensorbit

# Of the pruned model's perplexity to the dense one's. It is 1.31 with fp32 products, and the rest is room for
# another processor's rounding, which leads the solver to slightly different masks.
MAX_PERPLEXITY_RATIO = 1.42


@pytest.mark.slow
@torch.no_grad()
def test_distilgpt2(cli, tmp_path):
    for name, topic in (("calibration", "specialnames"), ("evaluation", "compound")):
        (tmp_path / name).write_text(topics[topic], "utf-8")
    settings = {name: tmp_path / name for name in ("calibration", "evaluation")}
    settings |= {"calibration_samples": 16, "sequence_length": 128, "prompt": "The capital of France is"}
    run = tiny.run_jobs("distilbert/distilgpt2", tmp_path / "results", **settings)
    assert tensorbit.load(run.model).generate(settings["prompt"], 8, temperature=0).strip()
    cli("export", run.model, "--output", tmp_path / "hf")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    inputs = tokenizer(topics["formatstrings"][:2000], return_tensors="pt")

    def perplexity(folder):
        return tiny.reference(folder)(**inputs, labels=inputs["input_ids"]).loss.exp().item()

    dense = perplexity(next(run.results.glob("*/files")))
    assert dense < perplexity(tmp_path / "hf") < MAX_PERPLEXITY_RATIO * dense
