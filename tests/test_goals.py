"""Goals in place of settings: a size, or a floor on the KL divergence."""

import itertools
import re
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers

from tensorbit import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.planning import measurements
from tensorbit.planning.knapsack import best_within, total
from tensorbit.planning.plan import Plan
from tensorbit.stages import statistics

WIDE = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "head_dim": 64,
    "num_attention_heads": 2,
    "initializer_range": 0.05,
}
LOUD = "model.layers.1.mlp.down_proj.weight"
MUTE = "model.layers.0.mlp.down_proj.weight"


def uneven_importance(model):
    model.get_parameter(LOUD).mul_(4)
    model.get_parameter(MUTE).mul_(0.02)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("wide") / "model", edit=uneven_importance, **WIDE)


def run_goal(source, results, until=None, **settings):
    return tiny.run_jobs(source, results, until, **{"calibration_samples": 32, "evaluation_samples": 8, **settings})


@pytest.fixture(scope="module")
def sized(source, tmp_path_factory):
    return run_goal(source, tmp_path_factory.mktemp("sized"), max_size=0.36)


@pytest.fixture
def measured(sized, tmp_path):
    return shutil.copytree(sized.results, tmp_path / "results")


def share(run, source):
    return run.model.stat().st_size / (source / "model.safetensors").stat().st_size


def kl(run):
    return run.record("evaluate", "quality.json")["kl_divergence"]


def pruned_share(run):
    layers = run.record("merge", "layers.json")
    return sum(layer["weights"] for layer in layers if layer["pruned"]) / sum(layer["weights"] for layer in layers)


def test_a_size_is_filled_and_the_bits_go_where_they_matter(sized, source):
    entries = Container(sized.model).entries
    assert 0.97 * 0.36 <= share(sized, source) <= 0.36
    assert entries[LOUD].bits > entries[MUTE].bits and not entries[LOUD].pattern
    # From some hundred tokens of a random model.
    assert 1 / 3 < Plan.read(sized.folder("plan") / "plan.json").prediction.kl / kl(sized) < 3


@torch.no_grad()
def test_it_beats_one_width_for_all_in_plain_transformers(sized, source, measured, tmp_path, cli):
    plain = run_goal(source, measured, "merge", sparsity="none", bits=4)
    chosen = run_goal(source, measured, "merge", max_size=f"{plain.model.stat().st_size}B")
    assert not {"windows", "gradients", "statistics", "measure", "calibrate"} & set(chosen.made)
    assert chosen.model.stat().st_size <= plain.model.stat().st_size
    tokens = torch.randint(256, (16, 16), generator=torch.Generator().manual_seed(0))
    wanted = tiny.reference(source)(tokens).logits.log_softmax(-1)
    losses = []
    for name, run in (("plain", plain), ("chosen", chosen)):
        cli("export", run.model, "--output", tmp_path / name)
        found = tiny.reference(tmp_path / name)(tokens).logits.log_softmax(-1)
        losses.append((wanted.exp() * (wanted - found)).sum())
    assert losses[1] < 0.6 * losses[0]


def test_what_is_given_beside_a_size_is_kept(source, measured):
    def planned(**settings):
        plan = Plan.read(run_goal(source, measured, "plan", **settings).folder("plan") / "plan.json")
        return [form for name, form in plan.tensors.items() if "_proj" in name], plan

    forms, _ = planned(max_size="30%", sparsity="2:4")
    assert all(form.pattern == (2, 4) for form in forms) and len({form.bits for form in forms}) > 1
    forms, _ = planned(max_size=0.25, sparsity="none")
    assert not any(form.pattern for form in forms)
    forms, _ = planned(max_size=0.29, bits=4)
    assert {form.bits for form in forms} == {4} and {form.pattern for form in forms} == {None, (2, 4)}
    _, plan = planned(max_size=0.36, table_bits=16)
    assert not plan.tensors["model.embed_tokens.weight"].changes
    forms, plan = planned(max_size="1GB")
    assert {str(form) for form in forms} == {"dense at 8 bits"}


def test_a_size_that_cannot_be_met_is_refused_with_one_that_can(source, measured, tmp_path):
    with pytest.raises(TensorbitError, match="nearest goal that can be met") as refusal:
        run_goal(source, tmp_path / "new", max_size=0.1)
    assert not list((tmp_path / "new").rglob("*.part"))
    nearest = re.search(r"is max_size=([\d.]+)MB", str(refusal.value))[1]
    run = run_goal(source, measured, "merge", max_size=f"{nearest}MB")
    assert 0.97 <= run.model.stat().st_size / (float(nearest) * 1e6) <= 1


def test_a_floor_that_cannot_be_met_is_refused_before_pruning(source, measured):
    before = set(measured.rglob("block-*"))
    with pytest.raises(TensorbitError, match="leave out sparsity") as refusal:
        run_goal(source, measured, bits="auto", sparsity="2:4", max_kl=1e-3)
    assert set(measured.rglob("block-*")) == before
    nearest = float(re.search(r"is max_kl=([\d.e-]+\d)", str(refusal.value))[1])
    assert kl(run_goal(source, measured, bits="auto", sparsity="2:4", max_kl=nearest)) <= nearest


@pytest.mark.slow
def test_a_looser_floor_gives_a_smaller_or_sparser_model(source, measured):
    strict, loose = (run_goal(source, measured, bits="auto", max_kl=floor) for floor in (1e-3, 1e-2))
    assert 5e-4 < kl(strict) <= 1e-3 and 5e-3 < kl(loose) <= 1e-2 and share(loose, source) < share(strict, source)
    strict, loose = (run_goal(source, measured, keep_dense="auto", max_kl=floor) for floor in (2e-3, 2e-2))
    assert kl(strict) <= 2e-3 and kl(loose) <= 2e-2 and 0 < pruned_share(strict) < pruned_share(loose) < 1
    assert not any(entry.bits for entry in Container(loose.model).entries.values())


@pytest.mark.parametrize("error", [0.2, pytest.param(6, marks=pytest.mark.slow)])
def test_a_wrong_estimate_is_corrected(source, measured, monkeypatch, capsys, error):
    def misjudged(harm, form, real=measurements.Harm.of):
        return error * real(harm, form)

    monkeypatch.setattr(measurements.Harm, "of", misjudged)
    run = run_goal(source, measured, bits="auto", max_kl=5e-3)
    assert 2.5e-3 < kl(run) <= 5e-3 and run.made.count("merge") in (2, 3)
    printed = capsys.readouterr()
    assert "Correcting the plan" in printed.err and printed.out.count("\nverdict ") == 1
    again = run_goal(source, measured, bits="auto", max_kl=5e-3)
    assert again.ran == [] and again.model == run.model


@pytest.mark.slow
def test_a_plan_is_corrected_at_most_twice(source, measured, monkeypatch):
    monkeypatch.setattr("tensorbit.planning.from_goal.AIMS", (4, 4, 4))
    with pytest.raises(TensorbitError, match=r"misses a gate: max_kl is 0\.005"):
        run_goal(source, measured, bits="auto", max_kl=5e-3)
    assert len(list(measured.glob("*/max_kl*/model.tbm"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("snapshot_seconds", [0, 999])
def test_killed_statistics_go_on(source, sized, tmp_path, monkeypatch, snapshot_seconds):
    blocks = []

    def gather_block(streamer, block, *arguments, real=statistics.gather_block):
        blocks.append(block)
        if blocks == [0, 1]:
            raise TensorbitError("cut")
        return real(streamer, block, *arguments)

    monkeypatch.setattr(statistics, "gather_block", gather_block)
    monkeypatch.setattr(statistics, "SNAPSHOT_SECONDS", snapshot_seconds)
    with pytest.raises(TensorbitError, match="cut"):
        run_goal(source, tmp_path, "merge", max_size=0.36, shards=1)
    resumed = Container(run_goal(source, tmp_path, "merge", max_size=0.36, shards=1).model)
    assert blocks == [0, 1, 1]
    in_two_shards = Container(sized.model)  # what is only rounded does not depend on the shards either
    assert all(resumed.hashes(name) == in_two_shards.hashes(name) for name in resumed.entries)


def test_statistics_serve_every_size_and_target_and_can_be_freed(source, sized, measured, cli):
    for settings in (
        {"max_size": 0.4},
        {"max_size": 0.5, "target": "compressed-tensors"},
        {"sparsity": "none", "bits": 5},
    ):
        assert not {"windows", "gradients", "statistics"} & set(run_goal(source, measured, "merge", **settings).made)
    cli("clean", "--results", measured)
    assert not list(measured.glob("*/statistics-*/*.part"))
    assert run_goal(source, measured, max_size=0.36).ran == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, settings",
    [
        ("mixtral", {"num_local_experts": 8, "tie_word_embeddings": False, **WIDE}),
        ("gpt2", {"n_embd": 128}),
        ("bert", {}),
    ],
)
def test_experts_transposed_layers_and_encoders(family, settings, text, tmp_path):
    source = tmp_path / "source"
    texts = {}
    if family == "bert":
        sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=258, max_position_embeddings=32, initializer_range=0.1, **sizes)
        torch.manual_seed(0)
        transformers.BertForSequenceClassification(config).bfloat16().save_pretrained(source)
        tiny.save_tokenizer(source, chat=False)
        (tmp_path / "lines.csv").write_text("text\n" + "\n".join(f"{i * 7919} {i} cats" for i in range(99)))
        texts = {"calibration": tmp_path / "lines.csv", "evaluation_samples": 64}  # each is one prediction
    else:
        tiny.make_model(source, family, **settings)
    sized = run_goal(source, tmp_path / "results", max_size=0.4, **texts)
    assert 0.97 * 0.4 <= share(sized, source) <= 0.4
    floor = float(f"{4 * kl(sized):.2g}")
    floored = run_goal(source, tmp_path / "results", bits="auto", max_kl=floor, **texts)
    assert kl(floored) <= floor and share(floored, source) < share(sized, source) and "measure" not in floored.made


@pytest.mark.slow
def test_every_width_can_be_distilled(source, measured):
    run = run_goal(source, measured, "verify_distilled", max_size=0.3, distill_tokens="48k")
    model = Container(run.model)
    assert {entry.bits for entry in model.entries.values()} >= {3, 4, 5} and share(run, source) <= 0.3
    (_, first), *_, (_, last) = model.provenance["distillation"]["curve"]
    assert last < first


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_against_brute_force(seed):
    random = np.random.default_rng(seed)
    weights = random.integers(1, 4, (7, 1))
    bits = np.array([3, 4, 5, 8])
    spend = (weights * bits).astype(float)
    loss = random.lognormal(0, 1.5, (7, 1)) * 4.0**-bits
    budget = random.uniform(spend[:, 0].sum(), spend[:, 2].sum())
    every = np.array(list(itertools.product(range(4), repeat=7)))
    losses, spends = (values[np.arange(7), every].sum(1) for values in (loss, spend))
    choice = best_within(loss, spend, budget)
    # With so few items, the one that no longer fits makes a difference.
    assert total(spend, choice) <= budget and total(loss, choice) <= 1.25 * losses[spends <= budget].min()
    assert best_within(loss, spend, spend[:, 0].sum() - 1) is None
