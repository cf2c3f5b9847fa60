"""compressed-tensors exports, which transformers loads with that library."""

import json
import re

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import tensorbit
from tensorbit import TensorbitError

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}
TEXT = "The cat sat on the mat, and then it ran."


@torch.no_grad()
def logprobs_in_transformers(folder):
    tokens = torch.tensor([tensorbit.load(folder.parent / "source")._runner.encode(TEXT)])
    logprobs = tiny.reference(folder)(tokens).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, tokens[0, 1:, None])[:, 0].numpy()


def widths(folder):
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    return {layer: group["weights"]["num_bits"] for group in groups.values() for layer in group["targets"]}


@pytest.mark.slow
def test_a_mixed_model_loads_and_agrees_with_our_runtime(cli, capsys, tmp_path):
    source = tiny.make_model(tmp_path / "source", "qwen2", use_sliding_window=False, **SIZES)
    run = tiny.run_jobs(source, tmp_path / "results", target="compressed-tensors", max_size=0.5)
    written = run.model.with_name("compressed-tensors")
    assert (
        0.93 * 0.5
        <= (written / "model.safetensors").stat().st_size / (source / "model.safetensors").stat().st_size
        <= 0.5
    )
    assert capsys.readouterr().out.endswith(f"vllm serve {written}\n")
    bits = widths(written)
    assert set(bits.values()) == {4, 8}
    assert run.record("evaluate", "quality.json")["judged_by"] == "exported"
    for block in ("model.layers.0", "model.layers.1"):  # vLLM joins these
        assert len({bits[f"{block}.self_attn.{name}_proj"] for name in "qkv"}) == 1
        assert bits[f"{block}.mlp.gate_proj"] == bits[f"{block}.mlp.up_proj"]
    assert all((x >= 0).all() for name, x in load_file(written / "model.safetensors").items() if "scale" in name)

    assert not cli("export", run.model, "--format", "compressed-tensors", "--output", tmp_path / "packed").err
    cli("export", run.model, "--output", tmp_path / "hf")
    found = logprobs_in_transformers(tmp_path / "packed")
    np.testing.assert_allclose(found, logprobs_in_transformers(tmp_path / "hf"), atol=0.02)  # folding rounds to bf16
    np.testing.assert_allclose(found, tensorbit.load(run.model).score(TEXT), atol=0.06)  # ours rounds the inputs


@pytest.mark.parametrize("family", ["llama", pytest.param("opt", marks=pytest.mark.slow)])
def test_a_model_of_another_target_goes_at_8_bits(family, cli, tmp_path):
    source = tiny.make_model(tmp_path / "source", family, hidden_size=64, intermediate_size=96)
    run = tiny.run_jobs(source, tmp_path / "results", "merge", bits=4)
    warnings = cli("export", run.model, "--format", "compressed-tensors", "--output", tmp_path / "packed").err
    assert "at 8 bits" in warnings and "target=compressed-tensors" in warnings and "as zeros" in warnings
    cli("export", run.model, "--output", tmp_path / "hf")
    found = logprobs_in_transformers(tmp_path / "packed")
    np.testing.assert_allclose(found, logprobs_in_transformers(tmp_path / "hf"), atol=0.08)


def is_matched(folder, layer):
    """As SGLang matches a layer, and vLLM one that it has no map of fused layers for."""
    return any(
        re.match(target[3:], layer) if target.startswith("re:") else target == layer for target in widths(folder)
    )


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_servers_find_their_own_names_for_the_layers(wrapped, cli, tmp_path):
    source = tiny.make_model(tmp_path / "source", "mistral", wrapped=wrapped, **SIZES)
    container = tiny.compress(source, tmp_path / "results", target="compressed-tensors", sparsity="none", bits=8)
    cli("export", container, "--format", "compressed-tensors", "--output", tmp_path / "packed")
    block = "language_model.model.layers.1" if wrapped else "model.layers.1"
    for layer in ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"):
        assert is_matched(tmp_path / "packed", f"{block}.{layer}")
    assert not is_matched(tmp_path / "packed", "vision_tower.transformer.layers.0.attention.qkv_proj")
    np.testing.assert_allclose(
        logprobs_in_transformers(tmp_path / "packed"), logprobs_in_transformers(source), atol=0.05
    )


def test_vllm_finds_a_bert_s_layers(cli, text, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=258, **sizes)).save_pretrained(tmp_path / "source")
    tiny.save_tokenizer(tmp_path / "source", chat=False)
    settings = {"target": "compressed-tensors", "sparsity": "none", "bits": 8, "calibration": text}
    container = tiny.compress(tmp_path / "source", tmp_path / "results", **settings)
    notes = cli("export", container, "--format", "compressed-tensors", "--output", tmp_path / "packed").err
    assert "SGLang refuses" in notes
    for layer in ("attention.output.qkv_proj", "attention.output.dense", "intermediate.dense", "output.dense"):
        assert is_matched(tmp_path / "packed", f"model.encoder.layer.0.{layer}")


@pytest.mark.parametrize("family, cause", [("mixtral", "it has experts"), ("gpt2", "Conv1D")])
def test_what_it_cannot_hold_is_refused(family, cause, tmp_path):
    source = tiny.make_model(tmp_path / "source", family)
    with pytest.raises(TensorbitError, match=cause):
        tiny.run_jobs(source, tmp_path / "results", target="compressed-tensors", bits=4)
    assert not list((tmp_path / "results").rglob("*.part"))
