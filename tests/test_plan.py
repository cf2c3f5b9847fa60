"""The plan: every stage follows it, whatever it says."""

import json

import numpy as np
import pytest
import tiny
import torch

import tensorbit
from tensorbit import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.number_formats import INT4, INT8
from tensorbit.pattern import Pattern
from tensorbit.planning.form import Form
from tensorbit.runtime.engine import replay
from tensorbit.stages import plan as plan_stage

MIXED = {
    "q_proj": Form(Pattern(2, 4), INT4),
    "k_proj": Form(None, INT8),
    "v_proj": Form(Pattern(6, 8)),
    "o_proj": Form(),
    "gate_proj": Form(Pattern(1, 4), INT8),
    "up_proj": Form(Pattern(2, 4), INT8),
    "down_proj": Form(None, INT4),
}


def follow(monkeypatch, forms):
    """Make the plan rule write these forms, by the layers' names."""

    def planned(*arguments, real=plan_stage.plan_from_settings):
        plan = real(*arguments)
        tensors = {name: forms.get(name.split(".")[-2], form) for name, form in plan.tensors.items()}
        return plan.replace(tensors=tensors)

    monkeypatch.setattr(plan_stage, "plan_from_settings", planned)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "magnitude"},
        pytest.param({"strategy": "BlockOBS", "distill_tokens": "2k"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@torch.no_grad()
def test_tensors_of_one_block_may_differ(llama, tmp_path, monkeypatch, cli, settings):
    follow(monkeypatch, MIXED)
    with torch.enable_grad():
        run = tiny.run_jobs(llama, tmp_path / "results", "smoke", **settings)
    cli("export", run.model, "--output", tmp_path / "hf")
    exported = tiny.reference(tmp_path / "hf")
    for name, entry in Container(run.model).entries.items():
        wanted = MIXED.get(name.split(".")[-2], Form())
        assert Form.of(entry) == wanted
        if wanted.pattern:
            assert (exported.get_parameter(name).view(-1, wanted.pattern.m) != 0).sum(1).max() == wanted.pattern.n
    tokens = list(range(40, 70))
    ours = replay(tensorbit.load(run.model)._runner.engine, tokens[:20], tokens[20:])
    theirs = exported(torch.tensor([tokens])).logits[0, 19:].numpy()
    assert np.abs(ours - theirs).max() < 0.03 * np.ptp(theirs)  # the runtime rounds inputs to 8 bits


def test_the_plan_can_be_read(finished):
    tensors = json.loads((finished.folder("plan") / "plan.json").read_text())["tensors"]
    assert tensors["model.layers.0.mlp.up_proj.weight"] == {"pattern": "2:4", "number_format": None}
    assert tensors["model.norm.weight"] == {"pattern": None, "number_format": None}


def test_shards_of_two_plans_are_not_merged(finished, llama, tmp_path, monkeypatch, cli):
    follow(monkeypatch, {"q_proj": Form()})
    other = tiny.run_jobs(llama, tmp_path / "other", "prune")
    parts = [*finished.folder("prune", 0).glob("*.part"), *other.folder("prune", 1).glob("*.part")]
    message = cli("merge", "--input", *parts, "--output", tmp_path / "model.tbm", status=1).err
    assert "parts of different plans" in message and not (tmp_path / "model.tbm").exists()


def test_a_changed_plan_is_followed(finished, llama, results, monkeypatch):
    follow(monkeypatch, {"q_proj": Form()})
    run = tiny.run_jobs(llama, results, "merge", ["-R", "plan"])
    assert Container(run.model).entries["model.layers.0.self_attn.q_proj.weight"].pattern is None


def test_verify_refuses_a_shard_that_does_not_follow_the_plan(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorbit.stages.prune.layer_forms", lambda plan, layers: {})
    with pytest.raises(TensorbitError, match="is dense at 16 bits, and the plan has it 2:4 at 16 bits"):
        tiny.run_jobs(llama, tmp_path, "verify", method="magnitude")
