"""llama.cpp's converter: as the base for families that we have no record for, and the reference for the others."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tiny
import torch
from llama_tools import CHATML, SIZES, convert, logits_in, make_source, relative_error, types_in
from tokenizer_families import make_tokenizer

from tensorbit import TensorbitError
from tensorbit.evaluate.llama_cpp import LlamaCppNetwork
from tensorbit.formats.container import Container
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.layout import LAYOUT, Layout, PlacedModel
from tensorbit.recipe import parse_recipes
from tensorbit.stages.local import LocalRun

PLAIN = tiny.LLAMA | SIZES | {"initializer_range": 0.06}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}  # all, so that no router tips
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_chunk_size": 16}
OTHERS = {
    "gpt2": {"n_embd": 64, "n_ctx": 256, "initializer_range": 0.06, "vocab_size": 512},  # transposed
    "gpt_neox": PLAIN | {"rotary_pct": 0.25},  # whose queries, keys and values are sorted apart
    "phi": PLAIN | {"partial_rotary_factor": 0.5, "num_key_value_heads": 4, "intermediate_size": 256},
    "olmo2": PLAIN,
    "starcoder2": PLAIN,
    "cohere": PLAIN,
    "granite": PLAIN,  # interleaved
    "mixtral": PLAIN | LOCAL_EXPERTS,  # stacked
    "qwen3_moe": PLAIN | EXPERTS | {"head_dim": 16},
    "granitemoe": PLAIN | LOCAL_EXPERTS,  # split
    "lfm2": PLAIN | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "block_ff_dim": 96},
    "granitemoehybrid": PLAIN | LOCAL_EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"]},
}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 32}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "n_shared_experts": 1}
SETTINGS = OTHERS | {
    "deepseek_v3": PLAIN | LATENT | EXPERTS | ROUTED | {"num_key_value_heads": 4, "num_nextn_predict_layers": 0}
}
KNOWN = {"llama3": "llama-bpe", "smollm": "smollm", "nemo": "tekken", "qwen2": "qwen2", "qwen3": "qwen2"}
KNOWN |= {"smollm3": "llama-bpe", "phi4-mini": "gpt-4o", "wrapped mistral": "tekken", "gemma3": "qwen2"}


def make_other(folder, family, **settings):
    tiny.make_model(folder, family, **SETTINGS[family] | settings)
    config = folder / "config.json"  # the converter wants some keys under the names that published models have
    config.write_text(json.dumps(json.loads(config.read_text()) | SETTINGS[family]))
    make_tokenizer("qwen", CHATML, special=["<|im_start|>", "<|im_end|>"]).save_pretrained(folder)
    return folder


def make_known(folder, name):
    """The converter wants SentencePiece's own file for Gemma's and Phi's tokenizers, unless they are like GPT-2's."""
    make_source(folder, name)
    if name in ("gemma3", "qwen2"):  # and transformers gives every Qwen2 that last token
        make_tokenizer("qwen", CHATML, special=["<|im_start|>", "<|im_end|>", "<|endoftext|>"]).save_pretrained(folder)
    if name == "phi4-mini":
        settings = folder / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    return folder


def nudge_one_matrix(model):
    weight = model.model.layers[1].self_attn.q_proj.weight
    weight += 0.003 * torch.randn_like(weight)


def clone_experts(model):
    """As a model that was upcycled from a dense one starts, here with some rows of zeros too."""
    for block in model.model.layers:
        for weight in block.mlp.experts.parameters():
            weight[0, :5] = 0
            weight[1:] = weight[0]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each model under its name, and its 16-bit file beside it."""
    folder = tmp_path_factory.mktemp("converted")
    jobs = [(make_other(folder / family, family), folder / f"{family}.gguf", "qwen2") for family in SETTINGS]
    jobs += [(make_known(folder / name, name), folder / f"{name}.gguf", KNOWN[name]) for name in KNOWN]
    jobs.append((make_other(folder / "cloned-f16", "mixtral", edit=clone_experts), folder / "cloned-f16.gguf", "qwen2"))
    convert(jobs)
    return folder


@pytest.mark.parametrize("family", [*OTHERS, "cloned-f16", "smollm"])
def test_llama_cpp_runs_the_base_with_our_weights(family, converted, llama_cpp, cli, tmp_path):
    base = converted / f"{family}.gguf"
    settings = {
        "model": str(converted / family),
        "target": "gguf",
        "gguf_base": str(base),
        "sparsity": "none",
        "bits": 4,
    }
    run = LocalRun(*parse_recipes(tiny.QUICK | settings), tmp_path / "results")
    folder = run.make(run.graph.of("export")[0]).parent
    file = folder / "model.gguf"
    assert "IQ4_NL" in types_in(file) and not {"BF16", "F16"} & types_in(file)
    cli("export", folder / "model.tbm", "--format", "hf", "--output", tmp_path / "hf")
    assert relative_error(llama_cpp, file, tmp_path / "hf") < 0.3 * relative_error(llama_cpp, base, tmp_path / "hf")

    layout = Layout.read(run.make(run.graph.of("locate")[0]) / LAYOUT)
    judged = LlamaCppNetwork(PlacedModel(GgufFile(file), Container(folder / "model.tbm"), layout))
    judged.load_on_demand()
    tokens, logits = logits_in(llama_cpp, file, "The quick brown fox")
    with torch.no_grad():
        assert np.std(judged.model(tokens).logits[0].numpy() - logits) < 0.03 * np.std(logits)
    theirs, ours = (metadata(path) for path in (base, file))
    assert {key for key in theirs | ours if theirs.get(key) != ours.get(key)} == {
        "general.file_type",
        "general.quantized_by",
    }


@pytest.mark.slow
def test_a_goal_with_experts_is_met_judged_and_published(converted, cli, tmp_path):
    base = converted / "qwen3_moe.gguf"
    settings = {"target": "gguf", "gguf_base": base, "max_size": "105kB", "calibration_samples": 16}
    run = tiny.run_jobs(converted / "qwen3_moe", tmp_path / "results", **settings)
    file = run.model.with_name("model.gguf")
    assert run.made.index("locate") < run.made.index("statistics")
    assert 95_000 < file.stat().st_size <= 105_000 and len(types_in(file) - {"F32"}) > 1
    assert run.record("evaluate", "quality.json")["judged_by"] == "exported"
    cli("export", run.model, "--format", "gguf", "--output", tmp_path / "out")
    assert (tmp_path / "out/model.gguf").read_bytes() == file.read_bytes()
    moved = shutil.copy(run.model, tmp_path)
    assert "is not beside it" in cli("export", moved, "--format", "gguf", "--output", tmp_path / "other", status=1).err


def test_a_goal_counts_the_inputs_of_a_transposed_layer(converted, tmp_path):
    settings = {"target": "gguf", "gguf_base": converted / "gpt2.gguf", "max_size": "180kB"}
    entries = Container(tiny.compress(converted / "gpt2", tmp_path, **settings)).entries
    assert not entries["transformer.h.0.mlp.c_fc.weight"].number_format.has_superblocks  # of 64 inputs, and 256 outputs


def test_what_is_not_found_stays_whole_and_is_reported(converted, tmp_path):
    """The converter cuts DeepSeek's kv_b_proj in two, and transposes one half."""
    settings = {"target": "gguf", "gguf_base": converted / "deepseek_v3.gguf", "bits": 8}
    run = tiny.run_jobs(converted / "deepseek_v3", tmp_path, "export", **settings)
    assert "such as blk.0.attn_k_b.weight, were not found" in run.record("export", "export.json")["notes"][-1]
    entries = Container(run.model).entries
    whole = {name.split(".")[-2] for name, entry in entries.items() if "_proj" in name and not entry.pattern}
    assert whole == {"kv_b_proj"}


@pytest.mark.parametrize(
    "family, changes, cause",
    [
        ("granite", {"seed": 1}, "only 0% of the source's weights"),
        ("olmo2", {}, "of the source's weights"),
        ("granite", {"edit": nudge_one_matrix}, "blk.1.attn_q.weight is close to"),
    ],
)
def test_a_base_of_another_model_is_refused(family, changes, cause, converted, tmp_path):
    source = make_other(tmp_path / "source", family, **{"seed": 2 if family == "olmo2" else 0} | changes)
    with pytest.raises(TensorbitError, match=f"another model: .*{cause}"):
        tiny.compress(source, tmp_path / "results", target="gguf", gguf_base=converted / "granite.gguf", bits=8)


def test_an_unknown_family_is_told_the_two_commands(converted, tmp_path):
    with pytest.raises(TensorbitError, match=r"(?s)convert_hf_to_gguf\.py.*gguf_base=base\.gguf"):
        tiny.compress(converted / "olmo2", tmp_path / "results", target="gguf", bits=8)


def values(file):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors}


def metadata(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items() if not key.startswith("GGUF.")}


@pytest.mark.parametrize("name", KNOWN)
def test_our_metadata_is_the_converter_s(name, converted, cli, tmp_path):
    cli("export", converted / name, "--format", "gguf", "--output", tmp_path / "model.gguf")
    theirs, ours = metadata(converted / f"{name}.gguf"), metadata(tmp_path / "model.gguf")
    # It gives a wrapped Mistral the wrapper's name, and guesses a model's names from its folder's.
    theirs = {key.replace("mistral3.", "llama."): value for key, value in theirs.items()}
    differing = {key for key, value in theirs.items() if ours.get(key) != value}
    excused = {"general.name", "general.basename", "general.size_label"}
    assert differing - excused == ({"general.architecture"} if name == "wrapped mistral" else set())
    theirs, ours = values(converted / f"{name}.gguf"), values(tmp_path / "model.gguf")
    assert theirs.keys() == ours.keys()
    for key, expected in theirs.items():  # it drops the spare rows of Gemma's table
        np.testing.assert_allclose(ours[key][: len(expected)], expected, rtol=1e-6)
