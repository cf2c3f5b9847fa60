"""Checkpoints as users bring them."""

import json
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest
import sentencepiece
import tiny
import torch
import twins
from safetensors.torch import load_file, save_file

from tensorbit import TensorbitError
from tensorbit.dtypes import bits
from tensorbit.formats.arrays import load_array
from tensorbit.formats.container import Container
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.writing import own_text


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **changes}))


@pytest.fixture
def source(tmp_path):
    return tiny.make_model(tmp_path / "source")


@pytest.fixture
def exported(cli, tmp_path):
    def run(source, **settings):
        done = tiny.run_jobs(source, tmp_path / "results", **settings)
        cli("export", done.model, "--output", tmp_path / "hf")
        return done, load_file(tmp_path / "hf/model.safetensors")

    return run


def test_tied_embeddings_are_stored_once(source, exported, tmp_path):
    before = rewrite(source, lambda x: {**x, "lm_head.weight": x["model.embed_tokens.weight"].clone()})
    run, after = exported(source)
    assert "lm_head.weight" not in Container(run.model).entries
    assert torch.equal(after["model.embed_tokens.weight"], before["lm_head.weight"])
    model = tiny.reference(tmp_path / "hf")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_gpt2_without_prefix_and_with_saved_masks(exported, tmp_path):
    masks = {f"h.{i}.attn.bias": torch.ones(1, 1, 8, 8).tril() for i in (0, 1)}
    masks["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    source = tiny.make_model(tmp_path / "source", "gpt2")
    rewrite(source, lambda x: {name.removeprefix("transformer."): value for name, value in x.items()} | masks)
    _, after = exported(source)
    assert all(torch.equal(after[name], mask) for name, mask in masks.items())
    block = tiny.reference(tmp_path / "hf").transformer.h[1]
    for layer in (block.attn.c_proj, block.attn.c_attn, block.mlp.c_proj):  # [inputs, outputs]
        assert ((layer.weight.T != 0).reshape(-1, 4).sum(1) == 2).all()


def test_memory_follows_the_sequence_length(tmp_path):
    source = tiny.make_model(tmp_path / "source", max_position_embeddings=1 << 40)  # any table of that size would fail
    run = tiny.run_jobs(source, tmp_path / "results")
    assert load_array(run.folder("calibrate") / "states-1.part").shape == (8, 16, 32)


def test_an_unreached_expert_is_pruned_by_magnitude(exported, tmp_path):
    def repel(model):
        model.model.embed_tokens.weight[:, 0] = 50  # so every token has a large first channel
        model.model.layers[0].mlp.gate.weight[2, 0] = -50

    source = tiny.make_model(tmp_path / "source", "mixtral", edit=repel)
    run, after = exported(source)
    noted = [layer for layer in run.record("merge", "layers.json") if layer["block"] == 0 and layer["note"]]
    names, before = [name for layer in noted for name in layer["tensors"]], load_file(source / "model.safetensors")
    assert len(names) == 3 and all("experts.2" in name for name in names) and "magnitude" in noted[0]["note"]
    assert all(torch.equal(after[name], twins.select(before[name], 2, 4)) for name in names)
    assert "no calibration token" in (run.folder("report") / "report.html").read_text()


@pytest.mark.parametrize("settings", [{}, {"method": "magnitude"}, {"calibration": "text"}], ids=str)
@pytest.mark.parametrize(
    "name, value", [("model.layers.1.mlp.up_proj.weight", torch.nan), ("model.norm.weight", torch.inf)]
)
def test_a_weight_that_is_not_finite_is_named(source, text, tmp_path, name, value, settings):
    rewrite(source, lambda x: {**x, name: x[name].index_fill(0, torch.tensor([3]), value)})
    with pytest.raises(TensorbitError, match=f"{name} .*NaN or infinity"):
        tiny.run_jobs(source, tmp_path / "results", **{k: text if v == "text" else v for k, v in settings.items()})
    assert not list(tmp_path.rglob("model.tbm"))


def test_activations_that_overflow_are_named(source, text, tmp_path):
    rewrite(source, lambda x: {name: value * 1e30 if "1.mlp" in name else value for name, value in x.items()})
    with pytest.raises(TensorbitError, match=r"activations .*model\.layers\.1.* NaN or infinity"):
        tiny.run_jobs(source, tmp_path / "results", calibration=text, evaluation=text)


def test_an_indivisible_width_stays_dense(exported, tmp_path):
    source = tiny.make_model(tmp_path / "source", intermediate_size=70)
    run, after = exported(source)
    dense = {layer["layer"]: layer["note"] for layer in run.record("merge", "layers.json") if not layer["pruned"]}
    assert dense == {"mlp.down_proj": "its 70 inputs do not divide by 4"}
    name = "model.layers.0.mlp.down_proj.weight"
    assert torch.equal(after[name], load_file(source / "model.safetensors")[name])


def test_every_type_is_kept(source, exported):
    def mix(tensors):
        types = {"q_proj": torch.float16, "up_proj": torch.float32, "norm": torch.float16, "o_proj": torch.float16}
        mixed = {k: v.to(next((t for word, t in types.items() if word in k), v.dtype)) for k, v in tensors.items()}
        mixed["model.norm.weight"][0] = 6e-8
        mixed["model.layers.0.self_attn.q_proj.weight"] *= 1e-4  # subnormal
        mixed["model.layers.1.self_attn.o_proj.weight"][0] = 65504  # any repair upwards overflows
        return {**mixed, "model.position_ids": torch.arange(5) + (1 << 60), "flags": torch.tensor([True, False])}

    before = rewrite(source, mix)
    _, after = exported(source)
    for name, tensor in before.items():
        assert after[name].dtype == tensor.dtype and after[name].isfinite().all()
        if "_proj" in name:
            assert (after[name] != 0).float().mean() > 0.45
        else:
            assert torch.equal(bits(after[name]), bits(tensor))


def test_files_that_split_blocks_and_a_stray_copy(source, cli, tmp_path):
    split = tiny.make_model(tmp_path / "split", save={"max_shard_size": "9KB"})
    (split / "consolidated.safetensors").write_bytes(b"not even safetensors")
    whole, parts = (tiny.run_jobs(folder, tmp_path / "results", "merge") for folder in (source, split))
    assert "0 of 20 tensors differ" in cli("diff", whole.model, parts.model, "--atol", 0).out


class Trap:
    def __reduce__(self):
        return os.abort, ()


def only_pickles(folder):
    (folder / "model.safetensors").unlink()
    torch.save(Trap(), folder / "pytorch_model.bin")


def remote_code(folder):
    (folder / "custom.py").write_text("import os; os.abort()")
    configure(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})


def missing_file(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    files = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


REFUSED = {
    "Pickled weights": only_pickles,
    "repository's own code": remote_code,
    "cannot be streamed": lambda folder: configure(folder, model_type="t5", architectures=["T5Model"]),
    "model.safetensors is cut short": lambda folder: os.truncate(folder / "model.safetensors", 9000),
    "model.safetensors is a Git LFS pointer": lambda f: (f / "model.safetensors").write_text(
        "version 1\noid sha256:0\n"
    ),
    "lacks model-2.safetensors": missing_file,
    "lacks model.layers.2": lambda folder: configure(folder, num_hidden_layers=3),
    "has shape": lambda folder: configure(folder, intermediate_size=64),
    "no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "sequence_length is 16": lambda folder: configure(folder, max_position_embeddings=8),
    "there is no folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_before_any_work(source, tmp_path, message):
    REFUSED[message](source)
    with pytest.raises(TensorbitError, match=message):
        tiny.run_jobs(source, tmp_path / "results")
    assert not list(tmp_path.rglob("*.part"))


def test_a_lone_sentencepiece_model_is_converted(source, text, tmp_path):
    for file in source.glob("tokenizer*"):
        file.unlink()
    options = {"vocab_size": 30, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=source / "tokenizer", **options)
    model = Container(tiny.compress(source, tmp_path / "results", method="magnitude"))
    expected = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model")).encode("the cat sat")
    assert Vocabulary(model).encode("the cat sat", special=False) == expected


def test_two_folders_with_one_name_never_share_results(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for seed, parent in enumerate(("a b", "é{x}")):
        tiny.make_model(tmp_path / parent / "model", seed=seed)
    one, other = (tiny.run_jobs(f"~/{parent}/model", tmp_path / "results", "merge") for parent in ("a b", "é{x}"))
    assert not one.graph.jobs.keys() & other.graph.jobs.keys() and one.model.read_bytes() != other.model.read_bytes()


@pytest.mark.slow
def test_a_model_larger_than_memory(llama, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000, total=1 << 30))
    run = tiny.run_jobs(llama, tmp_path / "streamed")
    assert run.model.read_bytes() == finished.model.read_bytes()
    monkeypatch.setattr(own_text, "STREAM_RATE", 10)
    with pytest.raises(TensorbitError, match="Set `calibration` to a text file"):
        tiny.run_jobs(llama, tmp_path / "refused")
    assert not list((tmp_path / "refused").rglob("*.part"))
