import re
from dataclasses import fields

import jsonschema
import pytest
import tiny
import yaml

from tensorbit import TensorbitError
from tensorbit.pattern import Pattern
from tensorbit.recipe import Recipe, config_schema, parse_recipes
from tensorbit.sizes import Size


def parse(text):
    return parse_recipes(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text, key, value",
    [
        *((f"sparsity: {form}", "sparsity", Pattern(2, 4)) for form in ("2:4", "'2:4'", "2/4", "2of4", "2 of 4")),
        ("sparsity: 16:32", "sparsity", Pattern(16, 32)),
        ("sparsity: 1:2", "sparsity", Pattern(1, 2)),
        ("damping: 1e-2", "damping", 0.01),
        ("strategy: iterative", "strategy", "Iterative"),
        ("strategy: BLOCK_OBS", "strategy", "BlockOBS"),
        ("method: Magnitude", "method", "magnitude"),
        ("keep_dense: 25%", "keep_dense", 0.25),
        ("ignore: '*.q_proj, *.k_proj'", "ignore", ("*.q_proj", "*.k_proj")),
        ("prompt: 42", "prompt", "42"),
        ("{sparsity: None, bits: int4}", "bits", 4),
        ("bits: 4", "table_width", 8),
        ("{bits: 8-bit, table_bits: 16}", "table_width", 16),
        *((f"max_size: {size}", "max_size", Size(1_500_000_000)) for size in ("1.5 GB", "1,5GB", "1500mb", "1.5G")),
        ("max_size: 1500MiB", "max_size", Size(1500 << 20)),
        *((f"max_size: {size}", "max_size", Size(share=0.3)) for size in ("0.3", "30%", "30 %", "0,3", ".3")),
        ("{bits: AUTO, max_kl: 0.1}", "keep_dense", "auto"),
        ("{bits: 4, max_kl: 0.1}", "goal", None),
        ("min_kept: 80%", "min_kept", 0.8),
        ("shards:", "shards", Recipe.shards),
    ],
)
def test_as_meant(text, key, value):
    assert [getattr(recipe, key) for recipe in parse(text)] == [value]


@pytest.mark.parametrize(
    "text, message",
    [
        ("sparsty: 2:4", "Did you mean sparsity?"),
        ("strategy: OneShoot", "Did you mean OneShot?"),
        ("device: tpu", "Did you mean cpu?"),
        *((f"sparsity: {form}", "0 < N < M <= 32") for form in ("4:2", "0:4", "4:4", "2:33", "2:64")),
        ("sparsity: 0.5", "N:M"),
        ("sparsity: []", "empty"),
        ("calibration_samples: 0", "calibration_samples: 0 is not allowed"),
        ("shards: 1.5", "whole number"),
        ("damping: .nan", "damping"),
        ("damping: 0,3", "a point for decimals"),
        ("keep_dense: 1", "not including, 1"),
        ("keep_dense: 0,25", "keep_dense: '0,25' is not allowed"),
        ("bits: 7", "Give 16, 8, 6, 5, 4 or 3"),
        ("max_size: 10", "has no unit, and as a share it is above 1. Give a size such as 100MB"),
        *((f"max_size: {size}", "Give a size such as 100MB") for size in ("-1GB", "0", "small", "100 parsecs", "120%")),
        ("max_size: 1,500MB", "decimal comma or a thousands separator"),
        ("bits: auto", "bits=auto needs a goal"),
        ("{keep_dense: auto, max_kl: 0}", "keep_dense=auto needs a goal"),
        ("{keep_dense: auto, sparsity: none, bits: 4, max_kl: 0.1}", "Use bits=auto"),
        ("{max_size: 1GB, method: magnitude}", "method=magnitude ignores"),
        ("sparsity: none", "nothing to do"),
        ("min_kept: 80", "a share from 0 to 1"),
        ("{min_kept: 0.5, probes: none}", "measured on the probes"),
        ("prompt: {a: b}", "quotes"),
    ],
)
def test_refused(text, message):
    with pytest.raises(TensorbitError, match=re.escape(message)):
        parse(text)


def test_lists_sweep():
    recipes = parse("{sparsity: [2:4, 4/8, 2of4], strategy: 'oneshot,Iterative'}")
    assert [f"{r.sparsity} {r.approach.name}" for r in recipes] == [
        "2:4 OneShot",
        "2:4 Iterative",
        "4:8 OneShot",
        "4:8 Iterative",
    ]


def test_sizes_sweep():
    for written in ("80MB,1.5GB", "[80MB, 1.5GB]"):
        assert [str(recipe.goal) for recipe in parse(f"max_size: {written}")] == ["max_size=80MB", "max_size=1500MB"]


def test_the_shipped_configs_and_their_manual():
    folder = tiny.ROOT / "config"
    assert parse((folder / "config.yaml").read_text()) == [Recipe()]
    assert parse((folder / "mistral-7b.yaml").read_text())[0].model == "mistralai/Mistral-7B-v0.1"
    documented = re.findall(r"^\| `(\w+)` \|", (folder / "README.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(field.name for field in fields(Recipe))


def test_the_schema_is_current_and_judges_configs():
    schema = yaml.safe_load((tiny.ROOT / "workflow/schemas/config.schema.yaml").read_text())
    assert schema == config_schema(), "run `make schema`"
    judge = jsonschema.Draft202012Validator(schema)
    assert all(judge.is_valid(yaml.safe_load(path.read_text())) for path in (tiny.ROOT / "config").glob("*.yaml"))
    assert judge.is_valid({"sparsity": ["2:4", 248], "strategy": "block_obs", "shards": None})
    assert not any(map(judge.is_valid, [{"sparsty": "2:4"}, {"shards": 0}, {"strategy": "Best"}, {"keep_dense": 1}]))


def test_ignore(llama, tmp_path):
    with pytest.raises(TensorbitError, match="q_prj"):
        tiny.run_jobs(llama, tmp_path, ignore=["*.q_prj"])
    assert not list(tmp_path.rglob("*.part"))
    layers = tiny.run_jobs(llama, tmp_path, "merge", ignore=["*.q_proj", "model.layers.1.*"]).record(
        "merge", "layers.json"
    )
    assert all(x["pruned"] == (x["block"] != 1 and "q_proj" not in x["layer"]) for x in layers)


def test_keep_dense_finds_the_harmed_layers(tmp_path):
    def mute_the_first_block(model):
        model.model.layers[0].self_attn.o_proj.weight *= 1e-3
        model.model.layers[0].mlp.down_proj.weight *= 1e-3

    source = tiny.make_model(tmp_path / "source", edit=mute_the_first_block)
    layers = tiny.run_jobs(source, tmp_path / "results", "merge", keep_dense=0.25).record("merge", "layers.json")
    dense = [layer for layer in layers if not layer["pruned"]]
    assert all("keep_dense" in layer["note"] for layer in dense)
    # The budget's remainder may fit only a small layer, from either block.
    assert sum(layer["weights"] for layer in dense if layer["block"] == 0) <= min(x["weights"] for x in layers)
    assert 0.2 < sum(layer["weights"] for layer in dense) / sum(layer["weights"] for layer in layers) <= 0.25
