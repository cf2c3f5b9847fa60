"""Adapters against peft, FP8 checkpoints against their arithmetic, and tokenizers that need converting."""

import base64
import json
import shutil

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizer_families import PATTERNS

from tensorbit import TensorbitError
from tensorbit.dtypes import to_torch
from tensorbit.formats.container import Container
from tensorbit.models.skeleton import plain_model
from tensorbit.models.source import open_source
from tensorbit.models.vocabulary import Vocabulary

TOKENS = torch.arange(200, 258)[None]
LAYERS = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
# The base's settings, and the adapter's.
ADAPTERS = {
    "plain": ({}, {"target_modules": "all-linear"}),
    "patterns": (
        {},
        {**LAYERS, "use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.down_proj": 3}},
    ),
    "dora": ({}, {**LAYERS, "use_dora": True}),
    "biases": ({"attention_bias": True, "mlp_bias": True}, {**LAYERS, "bias": "all", "lora_bias": True}),
    "saved norms and head": ({}, {**LAYERS, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "a saved embedding, which was tied": ({}, {**LAYERS, "modules_to_save": ["embed_tokens"]}),
    "tables that stay tied": ({}, {**LAYERS, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tables": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "some tokens": ({}, {**LAYERS, "trainable_token_indices": [201, 257]}),
    "Conv1D": ({"family": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "fused layers": ({"family": "phi3"}, {"target_modules": ["qkv_proj"]}),
    "a wrapper": ({"wrapped": True}, {"target_modules": r".*language_model.*\.q_proj"}),
}


@torch.no_grad()
def make_adapter(base, folder, new_tokens=0, **settings):
    """Returns peft's model."""
    model = tiny.reference(base)
    if new_tokens:
        model.resize_token_embeddings(258 + new_tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=bool(new_tokens))
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ADAPTERS)
@torch.no_grad()
def test_a_merged_adapter_agrees_with_peft(case, tmp_path):
    base = tiny.make_model(tmp_path / "base", dtype=torch.float32, **ADAPTERS[case][0])
    wanted = make_adapter(base, tmp_path / "adapter", **ADAPTERS[case][1])(input_ids=TOKENS).logits
    merged = plain_model(open_source(base, tmp_path / "adapter"))
    torch.testing.assert_close(merged(input_ids=TOKENS).logits, wanted, atol=1e-4, rtol=0)
    assert (tiny.reference(base)(input_ids=TOKENS).logits - wanted).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("on_hub", ["base", "adapter"])
@torch.no_grad()
def test_an_adapter_with_new_tokens_runs_from_a_folder_or_the_hub(on_hub, llama, hub, cli, tmp_path):
    adapter = tmp_path / "adapter"
    wanted = make_adapter(llama, adapter, new_tokens=2, **LAYERS)(input_ids=TOKENS + 2).logits
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.chat_template = "<a>" + tiny.TEMPLATE
    tokenizer.save_pretrained(adapter)
    settings = {"sparsity": "none", "bits": 8, "method": "magnitude"}
    if on_hub == "adapter":
        shutil.rmtree(hub.folder)
        shutil.copytree(adapter, hub.folder)
        run = tiny.run_jobs("org/tiny", tmp_path / "results", **settings)
    else:
        run = tiny.run_jobs(adapter, tmp_path / "results", base_model="org/tiny", **settings)
    cli("export", run.model, "--output", tmp_path / "hf")
    assert (tiny.reference(tmp_path / "hf")(TOKENS + 2).logits - wanted).std() < 0.05 * wanted.std()
    assert (
        Vocabulary(Container(run.model)).turn[0].startswith("<a>")
        and "lm_head.weight" not in Container(run.model).entries
    )
    assert "base_model" in (run.folder("report") / "recipe.tsv").read_text()
    cli(
        "eval", run.model, "--against", adapter, "--probes=none", "--samples=1", "--sequence-length=16", "--max-kl=0.01"
    )


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"peft_type": "PREFIX_TUNING"}, "cannot be merged here: PREFIX_TUNING"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa, which changes its base's weights"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/gone/model"}, "name it as `base_model`"),
        ({"base_model_name_or_path": "wider"}, "does not fit model.layers.0.mlp.down_proj"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(changes, cause, llama, tmp_path):
    make_adapter(llama, tmp_path / "adapter", **LAYERS)
    tiny.make_model(tmp_path / "wider", num_hidden_layers=4, intermediate_size=80)
    configure(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(TensorbitError, match=cause):
        tiny.run_jobs(tmp_path / "adapter", tmp_path / "results", flags=["-n"], cwd=tmp_path)


def configure(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def in_fp8(folder, block, scale_name):
    """Rewrite a model with a scale for each block of this size. Returns the weights that it then stands for."""
    tensors = load_file(folder / "model.safetensors")
    meant = dict(tensors)
    for name in [name for name in tensors if "_proj" in name]:
        weight = tensors[name].float()
        bands = [rows.split(block[1], 1) for rows in weight.split(block[0])]
        scales = torch.tensor([[piece.abs().max() / 448 for piece in band] for band in bands])
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[name + scale_name] = scales.reshape(()) if block == (999, 999) else scales
        tensors[name.replace("weight", "input_scale")] = torch.ones(())
        meant[name] = (tensors[name].float() * spread).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    sized = {"weight_block_size": block} if scale_name == "_scale_inv" else {}
    configure(folder / "config.json", quantization_config={"quant_method": "fp8", **sized})
    return meant


@pytest.mark.parametrize("block, scale_name", [((16, 32), "_scale_inv"), ((1, 999), "_scale"), ((999, 999), "_scale")])
def test_fp8_is_widened(block, scale_name, tmp_path):
    meant = in_fp8(tiny.make_model(tmp_path), block, scale_name)
    store = open_source(tmp_path)
    torch.testing.assert_close(
        {name: to_torch(store.read(name), "bf16") for name in store.entries}, meant, rtol=0, atol=0
    )


@pytest.mark.slow
def test_the_report_says_what_an_fp8_source_is_compared_with(hub, tmp_path, capsys):
    in_fp8(hub.folder, (16, 32), "_scale_inv")
    run = tiny.run_jobs("org/tiny", tmp_path / "results", sparsity="none", bits=8, method="magnitude")
    assert "The source is in FP8. The original here is its weights widened" in capsys.readouterr().out
    assert "quantization_config" not in Container(run.model).json("config.json")


def test_a_quantization_config_counts_only_with_quantized_weights(tmp_path):
    source = tiny.make_model(tmp_path / "source")
    configure(source / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    model = Container(tiny.compress(source, tmp_path / "results", method="magnitude"))
    assert "every weight is a float" in model.provenance["source"]["notes"][0]
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] = torch.zeros(1152, 1, dtype=torch.uint8)
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(TensorbitError, match="already quantized"):
        tiny.compress(source, tmp_path / "results", method="magnitude")


def test_a_lone_tekken_tokenizer_is_converted(tmp_path):
    source = tiny.make_model(tmp_path / "source", "mistral", vocab_size=288, bos_token_id=1, eos_token_id=2)
    for file in source.glob("tokenizer*"):
        file.unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"ca", b"cat"]
    special = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{index}>" for index in range(3, 30))]
    sizes = {"num_vocab_tokens": len(pieces), "default_vocab_size": 288, "default_num_special_tokens": len(special)}
    tekken = {
        "config": {"pattern": PATTERNS["tekken"], "version": "v7", **sizes},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }
    (source / "tekken.json").write_text(json.dumps(tekken))
    model = Container(tiny.compress(source, tmp_path / "results", method="magnitude"))
    assert Vocabulary(model).encode("a cat") == transformers.AutoTokenizer.from_pretrained(source).encode("a cat")
