"""Weights of 4 and 8 bits, from the solver to text."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file
from test_architectures import CASES

import tensorbit
from tensorbit.encodings import Integer
from tensorbit.formats.container import Container
from tensorbit.runtime.engine import replay
from tensorbit.runtime.llama import CompiledEngine


@pytest.mark.slow
@pytest.mark.parametrize(
    "case, settings",
    [
        ("llama", {"bits": 4}),
        ("llama", {"bits": 8, "ignore": "*.k_proj", "strategy": "OneShot", "table_bits": 16}),
        ("llama", {"bits": 4, "strategy": "BlockOBS", "keep_dense": 0.2}),
        ("mistral", {"bits": 4, "sparsity": "none", "table_bits": 4}),
        ("qwen2", {"bits": 4, "sparsity": "3:7"}),  # widths of 32 and 72
        ("qwen3", {"bits": 8, "sparsity": "6:8", "method": "magnitude"}),
        ("qwen3", {"table_bits": 8}),
        ("gpt2", {"bits": 4}),
        ("gpt2", {"bits": 8, "sparsity": "none", "method": "magnitude"}),
        ("mixtral", {"bits": 4}),
        ("mixtral-fused", {"bits": 4, "strategy": "BlockOBS"}),
    ],
    ids=str,
)
@torch.no_grad()
def test_folder_to_text(tmp_path, cli, case, settings):
    family, options = CASES[case]
    source = tiny.make_model(
        tmp_path / "source", family, **options, **({"intermediate_size": 70} if case == "qwen2" else {})
    )
    run = tiny.run_jobs(source, tmp_path / "results", "smoke", **settings)
    cli("export", run.model, "--output", tmp_path / "hf")
    entries, exported = Container(run.model).entries, load_file(tmp_path / "hf/model.safetensors")
    for name, entry in entries.items():
        table = any(word in name for word in ("embed_tokens", "lm_head", "wte"))
        layer = len(entry.shape) > 1 and not table and "gate." not in name and "wpe" not in name
        wanted = settings.get("table_bits", 8) if table else settings.get("bits", 16) if layer else 16
        assert (entry.bits or 16) == wanted
        if entry.pattern:
            groups = (exported[name].T if entry.transposed else exported[name]).reshape(-1, entry.pattern.m)
            assert (groups != 0).sum(1).max() == entry.pattern.n
    assert any(entry.pattern for entry in entries.values()) == (settings.get("sparsity") != "none")

    tokens, engine = list(range(40, 120)), tensorbit.load(run.model)._runner.engine
    ours = replay(engine, tokens[:70], tokens[70:])
    theirs = tiny.reference(tmp_path / "hf")(torch.tensor([tokens])).logits[0, 69:].numpy()
    assert np.median(np.abs(ours - theirs).max(1)) < 0.02 * np.ptp(theirs)  # rounding may tip a router

    cli("merge", "--input", run.model, "--output", tmp_path / "again.tbm")
    cli("export", run.model, "--format", "tb01", "--output", tmp_path / "old.tbm")
    for other in ("hf", "again.tbm", "old.tbm"):
        cli("diff", run.model, tmp_path / other, "--atol", 0)
    assert "bits" in cli("verify", tmp_path / "again.tbm").out
    listed = json.loads(cli("inspect", run.model, "--json").out)["tensors"]
    assert {row["name"]: row["bits"] for row in listed} == {name: entry.bits for name, entry in entries.items()}


@pytest.mark.slow
def test_a_sweep_of_bits_with_the_dense_control(tmp_path):
    source = tiny.make_model(
        tmp_path / "source", hidden_size=128, intermediate_size=192, head_dim=64, initializer_range=0.05
    )
    run = tiny.run_jobs(source, tmp_path / "results", sparsity="2:4,none", bits="16,8,4", calibration_samples=32)
    table = pd.read_csv(run.folder("compare") / "comparison.tsv", sep="\t", index_col=["sparsity", "bits"])
    kl, size = table["kl_divergence"], table["size_ratio"]
    assert kl["none", 16] == 0 < kl["none", 8] < kl["none", 4] < kl["2:4", 16]
    assert [kl["2:4", 8], kl["2:4", 4]] == pytest.approx([kl["2:4", 16]] * 2, rel=0.3)  # pruning costs far more
    assert size["2:4", 4] < size["none", 4] < size["2:4", 8] < size["none", 8] < size["2:4", 16] < 1


@pytest.mark.parametrize("blob", ["scales", "positions"])
def test_the_smoke_test_fails_one_wrong_scale_or_position(llama, tmp_path, monkeypatch, blob):
    def product(self, *arguments, real=Integer.product):
        wrong = {key: value.clone() for key, value in self.blobs.items()}
        if blob in wrong:
            wrong[blob].view(-1)[:4] ^= 1
        return real(Integer(self.entry, wrong), *arguments)

    monkeypatch.setattr(Integer, "product", product)
    with pytest.raises(tensorbit.TensorbitError, match=r"multiplies .* wrongly"):
        tiny.run_jobs(llama, tmp_path, "smoke", method="magnitude", bits=4)


def test_the_smoke_test_fails_a_step_that_takes_wrong_scales(llama, tmp_path, monkeypatch):
    def matrix(self, layer, real=CompiledEngine._matrix):
        other = layer._replace(module=layer.module.replace("up_", "gate_"))
        return real(self, layer)._replace(scales=real(self, other).scales)

    monkeypatch.setattr(CompiledEngine, "_matrix", matrix)
    with pytest.raises(tensorbit.TensorbitError, match="differ from transformers"):
        tiny.run_jobs(llama, tmp_path, "smoke", method="magnitude", bits=4)
