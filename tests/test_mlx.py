"""MLX exports, held against the real mlx-lm and plain transformers."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import torch
from llama_tools import FAMILIES, make_source

from tensorbit import TensorbitError
from tensorbit.dtypes import decode
from tensorbit.export import mlx
from tensorbit.formats.container import Container

TOKENS = np.random.default_rng(0).integers(3, 250, (1, 48))
WIDE = {"intermediate_size": 128, "initializer_range": 0.08}


def relative_error(folder, checkpoint):
    model, _ = mlx_lm.load(folder)
    model.set_dtype(mx.float32)
    with torch.no_grad():
        wanted = tiny.reference(checkpoint)(torch.from_numpy(TOKENS)).logits.numpy()
    return np.std(np.array(model(mx.array(TOKENS))) - wanted) / np.std(wanted)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_are_packed_as_mlx_packs_them(bits):
    weights = mx.array(np.random.default_rng(bits).normal(size=(5, 192)).astype(np.float32))
    words, scales, biases = mx.quantize(weights, 64, bits)
    expected = np.array(mx.dequantize(words, scales, biases, 64, bits))
    assert np.allclose(mlx._weights(*map(np.array, (words, scales, biases)), "fp32", 192), expected, atol=1e-6)
    codes = mx.dequantize(words, mx.ones_like(scales), mx.zeros_like(biases), 64, bits)
    assert np.array_equal(mlx._pack(np.array(codes).astype(np.uint8), bits), np.array(words))


@pytest.mark.parametrize("name", FAMILIES)
def test_mlx_lm_has_the_logits_of_each_family(name, cli, tmp_path):
    window = {"gemma3": {"sliding_window": 16}, "nemo": {"sliding_window": 64}}.get(name, {})
    source = make_source(tmp_path / "source", name, **WIDE, **window)
    notes = cli("export", source, "--format", "mlx", "--output", tmp_path / "out").err
    assert ("keep a chat within 64 tokens" in notes) == (name == "nemo")
    if name == "phi4-mini":
        assert "long factors" in notes
        config = json.loads((source / "config.json").read_text())
        config["rope_parameters"]["short_factor"] = config["rope_parameters"]["long_factor"]
        (source / "config.json").write_text(json.dumps(config))
    assert relative_error(tmp_path / "out", source) < 1e-4
    _, tokenizer = mlx_lm.load(tmp_path / "out")
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in tokenizer.eos_token_ids


@pytest.mark.slow
def test_a_goal_mixes_widths_and_is_judged_as_mlx_reads_it(cli, tmp_path):
    source = make_source(tmp_path / "source", "qwen2", **WIDE)
    run = tiny.run_jobs(source, tmp_path / "results", target="mlx", max_size="5.2bpw", calibration_samples=16)
    file = run.model.parent / "mlx/model.safetensors"
    store = Container(run.model)
    assert 0.9 < 8 * file.stat().st_size / sum(entry.count for entry in store.entries.values()) / 5.2 <= 1
    assert len({entry.bits for entry in store.entries.values() if entry.bits}) > 1
    assert run.record("export", "export.json")["notes"] == []
    assert run.record("evaluate", "quality.json")["judged_by"] == "exported"

    name = "model.layers.0.mlp.up_proj"  # whose rows hold the next layer's factors
    stored = mx.load(str(file))
    numbers = [stored[f"{name}.{kind}"].astype(mx.float32) for kind in ("scales", "biases")]
    theirs = np.array(mx.dequantize(stored[f"{name}.weight"], *numbers, 64, store.entries[f"{name}.weight"].bits))
    assert np.allclose(decode(mlx.read_back(file, store, 1).read(f"{name}.weight"), "bf16"), theirs, rtol=2**-8)
    cli("export", run.model, "--format", "hf", "--output", tmp_path / "hf")
    assert relative_error(file.parent, tmp_path / "hf") < 0.02
    assert mlx_lm.generate(*mlx_lm.load(file.parent), "The fox", max_tokens=4)


@pytest.mark.parametrize(
    "name, settings, export_format, note",
    [
        ("phi3", {"target": "mlx", "bits": 4}, "mlx", "exported as zeros"),
        ("gemma3", {"target": "mlx", "bits": 3, "sparsity": "none"}, "mlx", ""),
        ("llama3", {"bits": 5, "sparsity": "none"}, "mlx", "cannot hold"),
        ("llama3", {"target": "mlx", "bits": 4, "sparsity": "none"}, "gguf", "cannot hold"),
    ],
)
def test_pruned_models_and_those_of_another_target(name, settings, export_format, note, cli, tmp_path):
    container = tiny.compress(make_source(tmp_path / "source", name, **WIDE), tmp_path / "results", **settings)
    assert note in cli("export", container, "--format", export_format, "--output", tmp_path / "out").err
    cli("export", container, "--format", "hf", "--output", tmp_path / "hf")
    if export_format == "mlx":
        assert relative_error(tmp_path / "out", tmp_path / "hf") < 0.04


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_scales_have_the_source_s_type(dtype, cli, tmp_path):
    source = make_source(tmp_path / "source", "llama3", dtype=dtype, **WIDE)
    container = tiny.compress(source, tmp_path / "results", target="mlx", sparsity="none", bits=4)
    cli("export", container, "--format", "mlx", "--output", tmp_path / "out")
    cli("export", container, "--output", tmp_path / "hf")
    assert relative_error(tmp_path / "out", tmp_path / "hf") < 0.005
    with pytest.raises(TensorbitError, match="already quantized, for MLX"):
        tiny.compress(tmp_path / "out", tmp_path / "again")


@pytest.mark.parametrize(
    "family, settings, cause",
    [("gpt2", {}, "it is a gpt2 model"), ("qwen3", {"attention_bias": True}, "its attention has biases")],
)
def test_what_mlx_lm_would_run_otherwise_is_refused_before_any_work(family, settings, cause, tmp_path):
    source = tiny.make_model(tmp_path / "source", family, **settings)
    with pytest.raises(TensorbitError, match=f"cannot be exported for MLX: {cause}"):
        tiny.compress(source, tmp_path / "results", target="mlx", bits=4)
