"""Language models that are saved in rarer ways, and the layers that a user wants kept."""

import json

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import tensorbit
from tensorbit import TensorbitError
from tensorbit.formats.container import Container

TEXT = "Once upon a time, there was a mill"
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "family, made_with, changes",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"attention_bias": False}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"mlp_bias": False}),
        ("llama", {"attention_bias": True}, {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
        ("qwen3", {"attention_bias": True}, {}),
        ("llama", {}, {"is_causal": False}),
        ("llama", {}, {"rope_parameters": YARN, "original_max_position_embeddings": 16}),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_config_decides_as_it_does_in_transformers(family, made_with, changes, tmp_path):
    source = tiny.make_model(tmp_path, family, **made_with)
    edit_config(source, **changes)
    model = tensorbit.load(source)
    tokens = torch.tensor(model._runner.encode(TEXT))
    wanted = tiny.reference(source)(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
    np.testing.assert_allclose(model.score(TEXT), wanted[:, 0], atol=1e-4)


@pytest.mark.parametrize("family, table", [("llama", "model.embed_tokens"), ("gemma2", "model.embed_tokens")])
def test_a_tied_table_that_is_stored_as_the_head(family, table, tmp_path):
    source = tiny.make_model(tmp_path / "source", family, tie_word_embeddings=True)
    clean = tiny.run_jobs(source, tmp_path / "results", "merge", bits=4, method="magnitude")
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop(f"{table}.weight")
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    run = tiny.run_jobs(source, tmp_path / "results", bits=4, method="magnitude")
    assert tensorbit.load(run.model).score(TEXT) == tensorbit.load(clean.model).score(TEXT)


def test_a_table_with_one_large_column_passes_verify(tmp_path):
    def enlarge(model):
        model.model.embed_tokens.weight[:, 0] = 4

    run = tiny.run_jobs(tiny.make_model(tmp_path / "source", edit=enlarge), tmp_path, "merge", sparsity="none", bits=4)
    assert Container(run.model).entries["model.embed_tokens.weight"].bits == 8


def test_ignore_warns_that_it_still_quantizes(llama, tmp_path):
    run = tiny.run_jobs(llama, tmp_path, sparsity="none", bits=8, ignore="*.down_proj", method="magnitude")
    assert "keep_whole=*.down_proj stops both" in (run.folder("report") / "summary.txt").read_text()


@pytest.mark.parametrize("settings", [{"bits": 4}, pytest.param({"max_size": 0.95}, marks=pytest.mark.slow)], ids=str)
def test_keep_whole_keeps_every_bit(llama, settings, tmp_path):
    """The head is tied, so only transformers has that name."""
    source = tiny.make_model(tmp_path / "source", hidden_size=128, intermediate_size=256)
    model = Container(tiny.compress(source, tmp_path, keep_whole="down_proj,lm_head", **settings))
    for name, original in load_file(source / "model.safetensors").items():
        is_whole = np.array_equal(model.read(name), original.view(torch.int16))
        assert is_whole == ("down_proj" in name or "embed" in name or "norm" in name), name
    with pytest.raises(TensorbitError, match="keep_whole: 'dwon_proj' matches nothing"):
        tiny.run_jobs(llama, tmp_path, keep_whole="dwon_proj")


@pytest.mark.parametrize(
    "family, settings, pruned",
    [
        ("llama", {"sparsity": "none", "bits": 3}, 0),
        ("llama", {"sparsity": "7:8", "bits": 4}, 14),
        ("gpt2", {"sparsity": "3:4"}, 8),
    ],
    ids=str,
)
def test_keep_zeros_tells_pruning_from_rounding(family, settings, pruned, cli, tmp_path):
    source = tiny.make_model(tmp_path / "source", family)
    cli("export", tiny.compress(source, tmp_path, method="magnitude", **settings), "--output", tmp_path / "hf")
    model = tiny.reference(tmp_path / "hf")
    if pruned:
        assert tensorbit.keep_zeros(model) == pruned
    else:
        with pytest.raises(TensorbitError, match="no pruned matrix"):
            tensorbit.keep_zeros(model)
