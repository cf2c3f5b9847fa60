"""One real model, from the Hub to text. distilgpt2 has six blocks, so it is quick."""

import math
from pydoc_data.topics import topics

import tiny
import torch
import transformers

import tensorbit


@torch.no_grad()
def test_distilgpt2(cli, tmp_path):
    for name, topic in (("calibration", "specialnames"), ("evaluation", "compound")):
        (tmp_path / name).write_text(topics[topic], "utf-8")
    settings = {name: tmp_path / name for name in ("calibration", "evaluation")}
    settings |= {"calibration_samples": 16, "sequence_length": 128, "prompt": "The capital of France is"}
    run = tiny.run_jobs("distilbert/distilgpt2", tmp_path / "results", **settings)
    assert tensorbit.load(run.model).generate(settings["prompt"], 8, temperature=0).strip()
    cli("export", run.model, "--output", tmp_path / "hf")

    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(
        topics["formatstrings"][:2000], return_tensors="pt"
    )
    dense = tiny.reference(next(run.results.glob("*/files")))
    before, after = (model(**ids, labels=ids["input_ids"]).loss for model in (dense, tiny.reference(tmp_path / "hf")))
    assert before < after < before + math.log(2.5)
