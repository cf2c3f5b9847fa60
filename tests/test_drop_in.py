"""The original tools' commands, as typed, and their real files."""

import json
import re
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import twins
from safetensors.torch import load_file, save_file

from tensorbit.formats.opening import open_store
from tensorbit.legacy.mock import write_mock_model
from tensorbit.stages import calibrate

SAMPLES = tiny.ROOT.parent / "shared/samples/tb01"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the original tools' sample files are absent")
QUICK = "--calibration-samples", 4, "--sequence-length", 16, "--device", "cpu"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def two_files(name, **settings):
    return sorted(tiny.make_model(Path(name), save={"max_shard_size": "34KB"}, **settings).glob("*.safetensors"))


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("n, m, width", [(2, 4, 1), (4, 8, 1), (8, 16, 2), (5, 32, 4)])
def test_mock_tensor_has_the_original_layout(cli, n, m, width):
    cli("tb-prune", "--mock-size", 16384, "--sparsity", f"{n}:{m}", "--output", "demo.tb")
    data = Path("demo.tb").read_bytes()
    masks_at = 4096 + 4 * 16384
    assert struct.unpack_from("<IIIIQQQQB", data) == (0x31304254, 1, n, m, 16384, 16384 // m * width, 4096, masks_at, 0)
    kept = np.frombuffer(data[4096:masks_at], "<f4").reshape(-1, m) != 0
    assert (kept.sum(1) == n).all() and not any(data[49:4096])
    assert np.array_equal(np.frombuffer(data[masks_at:], f"<u{width}"), kept @ (1 << np.arange(m)))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_prune_merge_and_run(cli, family):
    files = two_files("source", family=family, **({"n_positions": 32} if family == "gpt2" else {}))
    parts = [f"pruned/{index}/" for index in range(len(files))]
    for file, part in zip(files, parts, strict=True):
        printed = cli(
            "tb-prune", "--model", file, "--sparsity", "2:4", "--strategy", "Iterative", "--output", part, *QUICK
        )
        assert "magnitude" not in printed.err
        assert {path.name for path in Path(part).iterdir()} == {"model.tbm", *(f"{x}.tb" for x in load_file(file))}
        cli("diff", part, f"{part}model.tbm", "--atol", 0)
    cli("merge", "--input", *parts, "--output", "pruned/model.tbm")
    printed = cli(
        "tb-run", "--model", "pruned/model.tbm", "--prompt", "The capital", "--max-tokens", 20, "--ignore-eos"
    )
    assert "20 tokens" in printed.err and "tokens" not in printed.out
    facts = json.loads(cli("inspect", "pruned/model.tbm", "--json").out)
    assert facts["provenance"]["recipe"]["strategy"] == "Iterative" and "tokenizer.json" in facts["files"]
    assert facts["pruned_count"] == {"llama": 14, "gpt2": 8}[family]
    assert re.search(r"incomplete: it lacks \S+\.weight", cli("tb-run", "--model-dir", parts[0], status=1).err)


def test_tb_prune_gives_the_workflow_s_weights(cli, llama, tmp_path):
    cli("tb-prune", "--model", llama / "model.safetensors", "--output", "out", *QUICK)
    run = tiny.run_jobs(llama, tmp_path / "results", "merge", shards=1, calibration_samples=4)
    assert "0 of 38" in cli("diff", "out", run.model, "--atol", 0).out
    texts = [
        cli("tb-run", *flags, "--temperature", 0).out for flags in (["--model-dir", "out"], ["--model", run.model])
    ]
    assert texts[0] == texts[1]


def test_a_lone_file_is_pruned_by_magnitude(cli):
    tensors = {name: twins.awkward(8, 8, "fp16", i) for i, name in enumerate(["../up/x.weight", "embed.weight"])}
    save_file(tensors, "lone.safetensors")
    assert (
        "Magnitude"
        in cli("tb-prune", "--model", "lone.safetensors", "--method", "EHAP", "--output", "a/b", status=1).err
    )
    assert not Path("a").exists()
    flags = "--architecture", "mistral", "--hidden-size", 8, "--intermediate", 16
    assert "by magnitude, because" in cli("tb-prune", "--model", "lone.safetensors", "--output", "a/b", *flags).err
    assert sorted(path.name for path in contents("a")) == [".._up_x.weight.tb", "embed.weight.tb", "model.tbm"]
    store = open_store(Path("a/b"))
    assert torch.equal(torch.tensor(store.read("../up/x.weight")), twins.select(tensors["../up/x.weight"], 2, 4))
    assert torch.equal(torch.tensor(store.read("embed.weight")), tensors["embed.weight"])
    assert store.provenance["original"]["intermediate_size"] == 16


def test_merge_refuses_what_does_not_belong_together(cli):
    (first, second), (_, stranger) = two_files("alpha"), two_files("beta", seed=1)
    for part, file, sparsity in (
        ("1", first, "2:4"),
        ("2", second, "2:4"),
        ("b", stranger, "2:4"),
        ("r", second, "1:4"),
    ):
        cli("tb-prune", "--model", file, "--method", "Magnitude", "--sparsity", sparsity, "--output", f"parts/{part}")
    shutil.copytree("parts/2", "parts/again")
    before = contents("parts")
    for parts, words in (
        (["1", "b"], ["different models", "parts/1", "alpha", "parts/b", "beta"]),
        (["1", "r"], ["different recipes", "parts/1", "2:4", "parts/r", "1:4"]),
        (["1"], ["Part 2 of 2 is missing"]),
        (["1", "2", "again"], ["parts/2", "parts/again"]),
    ):
        message = cli("merge", "--input", *(f"parts/{x}" for x in parts), "--output", "parts/model.tbm", status=1).err
        assert all(word in message for word in words), message
    assert "one of the inputs" in cli("merge", "--input", "parts/1", "parts/2", "--output", "parts/1", status=1).err
    assert contents("parts") == before


def test_export_suits_the_original_runner(cli, finished):
    cli("export", finished.model, "--format", "tb01", "--output", "old.tbm")
    data = Path("old.tbm").read_bytes()
    index = json.loads(data[-4 - int.from_bytes(data[-4:], "little") : -4])
    assert (index["architecture"], index["config"]["num_layers"], index["config"]["num_kv_heads"]) == ("llama", 4, 2)
    assert all(
        x["dtype"] == "fp32" and len(x["shape"]) == 2 and data[x["offset"] :][:4] == b"TB01" for x in index["tensors"]
    )
    assert isinstance(index["tensorbit"], str)
    assert "in use" in cli("export", finished.model, "--output", ".", status=1).err


def test_no_output_destroys_an_input(cli, llama):
    before = contents(shutil.copytree(llama, "source"))
    for file in ("source/model.safetensors", "source/config.json"):
        assert "one of the inputs" in cli("merge", "--input", "source", "--output", file, status=1).err
        flags = "--format", "tb01", "--output", file, "--force"
        assert "one of the inputs" in cli("export", "source", *flags, status=1).err
    assert contents("source") == before


def test_another_model_is_replaced_only_by_force(cli, finished, llama):
    other = tiny.make_model(Path("other"), seed=1) / "model.safetensors"
    for folder, commands in enumerate(
        [
            [("export", finished.model, "--format", "tb01"), ("export", llama, "--format", "tb01")],
            [("merge", "--input", finished.model), ("merge", "--input", llama)],
            [("tb-prune", "--method", "Magnitude", "--model", file) for file in (llama / other.name, other)],
        ]
    ):
        Path(str(folder)).mkdir()
        first, second = ([*command, "--output", folder] for command in commands)
        cli(*first)
        cli(*first)
        before = contents(str(folder))
        assert "--force" in cli(*second, status=1).err and contents(str(folder)) == before
        cli(*second, "--force")
        assert contents(str(folder)) != before
    assert "--force" in cli("tb-prune", "--output", "0/model.tbm", status=1).err
    for flags in ([], ["--sparsity", "1:4"]):
        cli("tb-prune", "--output", "mock.tbm", *flags)


def test_an_export_that_was_killed_can_be_repeated(cli, finished):
    dying = "import os, sys, tensorbit.export.hf as s, tensorbit.cli.main as m; save = s.write_safetensors; "
    dying += "s.write_safetensors = lambda *a, **k: (save(*a, **k), os.kill(os.getpid(), 15)); m.main(sys.argv[1:])"
    done = tiny.call([sys.executable, "-c", dying, "export", finished.model, "--output", "hf"], ".", check=False)
    assert done.returncode == -15 and contents("hf")
    cli("export", finished.model, "--output", "hf")
    assert "0 of 38" in cli("diff", "hf", finished.model).out and not list(Path("hf").glob(".*"))


@pytest.mark.parametrize("family, sparsity", [("llama", "2:4"), ("llama", "6:8"), ("gpt2", "2:4"), ("mixtral", "1:4")])
def test_an_export_s_pattern_is_found_and_packed(cli, tmp_path, family, sparsity):
    source = tiny.make_model(Path("source").absolute(), family)
    model = tiny.compress(source, tmp_path / "results", method="magnitude", sparsity=sparsity)
    cli("export", model, "--output", "hf")
    assert f"of them {sparsity}" in cli("verify", "hf").out and "0 of them" in cli("verify", source).out
    cli("merge", "--input", "hf", "--output", "again.tbm")
    assert open_store(Path("again.tbm")).entries == open_store(model).entries
    cli("diff", "again.tbm", model, "--atol", 0)


def test_a_file_with_no_block_is_only_copied(cli, monkeypatch):
    files = sorted(tiny.make_model(Path("source"), save={"max_shard_size": "17KB"}).glob("*.safetensors"))
    assert list(load_file(files[0])) == ["model.embed_tokens.weight"]
    for index, file in reversed(list(enumerate(files))):
        if index == 0:
            monkeypatch.delattr(calibrate, "calibrate")
        cli("tb-prune", "--model", file, "--output", f"parts/{index}", *QUICK)
    cli("merge", "--input", *sorted(Path("parts").iterdir()), "--output", "model.tbm")
    assert open_store(Path("model.tbm")).provenance["calibration"]["samples"] == 4


def test_mock_run(cli):
    flags = "--mock-hidden", 64, "--mock-intermediate", 32, "--mock-layers", 1, "--mock-vocab", 50, "--mock-seq-len", 12
    printed = cli("tb-run", "--mock", *flags, "--temp-dir", "scratch")
    assert len(printed.out) == 12 - len("hello") + 1 and "context limit of 12" in printed.err
    assert not contents("scratch")


def test_unknown_words_get_a_suggestion(cli):
    assert "Did you mean --sparsity?" in cli("tb-prune", "--sparsty", "2:4", status=2).err
    assert "Did you mean Iterative?" in cli("tb-prune", "--strategy", "Iterativ", status=1).err
    assert "Did you mean --max-tokens?" in cli("tb-run", "--mock", "--max_tokens", 3, status=2).err
    assert "Did you mean verify?" in cli("verfy", status=2).err
    assert "back end      cpu, because" in cli("doctor", "--device", "cpu").out


@needs_samples
def test_the_original_s_files_open(cli):
    for name in ("mock-2of4.tb", "mock-4of8.tb", "merged.tbm", "shard-1"):
        assert cli("verify", SAMPLES / name).out.startswith("OK")
    assert "truncated" in cli("verify", SAMPLES / "mock-8of16.tb").err
    assert "ruins a model" in cli("inspect", SAMPLES / "model.tbm").err
    source, store = load_file(SAMPLES / "source/model.safetensors"), open_store(SAMPLES / "model.tbm")
    assert {name: entry.shape for name, entry in store.entries.items()} == {k: v.shape for k, v in source.items()}


@needs_samples
def test_the_original_s_models_merge_and_run(cli):
    cli("merge", "--input", SAMPLES / "shard-1", SAMPLES / "shard-2", "--output", "joined.tbm")
    cli("diff", "joined.tbm", SAMPLES / "merged.tbm", "--atol", 0)
    assert open_store(Path("joined.tbm")).entries["lm_head.weight"].shape == (64, 32)
    write_mock_model(Path("mock.tbm"), 4, 4, 1, 64, 8)
    Path("tokenizer.json").write_bytes(open_store(Path("mock.tbm")).files["tokenizer.json"]())
    assert "--tokenizer" in cli("tb-run", "--model", SAMPLES / "model.tbm", status=1).err
    flags = "--tokenizer", "tokenizer.json", "--temperature", 0, "--max-tokens", 6, "--ignore-eos"
    files = SAMPLES / "merged.tbm", "joined.tbm"  # one has no config, the other the original's default sizes
    assert all("--config" in cli("tb-run", "--model", file, *flags, status=1).err for file in files)
    flat, shaped = (cli("tb-run", "--model", file, "--config", SAMPLES / "source", *flags).out for file in files)
    assert flat == shaped and len(flat) == 7
    assert "6 tokens" in cli("tb-run", "--model", SAMPLES / "model.tbm", *flags).err
