"""Mixing value heads and reordering neurons, against plain transformers and brute force."""

import itertools

import pytest
import tiny
import torch
import twins
from safetensors.torch import load_file

from tensorbit import TensorbitError
from tensorbit.compress.rearrange import value_heads
from tensorbit.compress.rearrange.block import DIFFERS, Sample, rearrange
from tensorbit.compress.rearrange.neurons import find_order
from tensorbit.compress.rearrange.saliency import LayerStatistics
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.overlay import Overlay
from tensorbit.models.network import Network
from tensorbit.models.skeleton import plain_model
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.planning.form import Form
from tensorbit.recipe import parse_recipes

PRUNED = Form(Pattern(2, 4))
WINDOWS = torch.randint(256, (4, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(value_heads, "STEPS", 20)


def rearrange_first_block(source):
    """Returns what was done, and the model with its new tensors."""
    store = Overlay(Checkpoint(source))
    streamer = Streamer(Network(store), WINDOWS)
    states = streamer.embed()
    sample = Sample(range(len(states)), states, torch.randn(states.shape, generator=torch.Generator().manual_seed(1)))
    with streamer.network.loaded(0):
        done, tensors = rearrange(streamer, 0, dict.fromkeys(streamer.network.layers(0), PRUNED), sample, seed=0)
    store.replace(tensors)
    return done, store


def leaves(layers):
    return {layer.name.rpartition(".")[2] for layer in layers}


@pytest.mark.parametrize(
    "family, settings, moved",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, "v_proj o_proj gate_proj up_proj down_proj"),
        ("qwen3", {}, "v_proj o_proj gate_proj up_proj down_proj"),  # heads that are wider than hidden / heads
        ("phi3", {}, "qkv_proj o_proj gate_up_proj down_proj"),
        ("gpt2", {}, "c_attn c_proj c_fc"),
        ("opt", {}, "v_proj out_proj fc1 fc2"),
        ("mixtral", {}, "v_proj o_proj"),
    ],
)
@torch.no_grad()
def test_the_model_computes_what_it_did(family, settings, moved, tmp_path):
    source = tiny.make_model(tmp_path, family, torch.float32, **settings)
    done, store = rearrange_first_block(source)
    assert leaves(done.layers) == set(moved.split()) and not done.notes
    for layer in done.layers:
        assert abs(store.read(layer.sources[0]) - store.source.read(layer.sources[0])).max() > 0.01
    expected = tiny.reference(source)(WINDOWS).logits
    torch.testing.assert_close(plain_model(store)(WINDOWS).logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_what_would_compute_something_else_is_left_as_it_was(tmp_path):
    """GPT-NeoX interleaves the rows of its queries, keys and values."""
    source = tiny.make_model(tmp_path, "gpt_neox", torch.float32, **tiny.LLAMA | {"num_key_value_heads": 4})
    done, store = rearrange_first_block(source)
    assert leaves(done.notes) == {"query_key_value", "dense"} and leaves(done.layers) == {
        "dense_h_to_4h",
        "dense_4h_to_h",
    }
    expected = tiny.reference(source)(WINDOWS).logits
    torch.testing.assert_close(plain_model(store)(WINDOWS).logits, expected, atol=1e-4, rtol=1e-4)
    with torch.enable_grad():
        run = tiny.run_jobs(source, tmp_path / "results", rearrange=True)
    assert DIFFERS in (run.folder("report") / "report.html").read_text()


def dropped(saliency, pattern):
    return (saliency * ~twins.mask(saliency, *pattern)).sum().item()


@pytest.mark.parametrize("pattern", [Pattern(2, 4), Pattern(1, 4), Pattern(3, 4)], ids=str)
def test_the_order_comes_near_the_best(pattern):
    saliency = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).square()
    orders = [[*first, *sorted({*range(8)} - {*first})] for first in itertools.combinations(range(8), 4)]
    losses = sorted(dropped(saliency[:, order], pattern) for order in orders)
    order = find_order(saliency, pattern, seed=0)
    assert sorted(order.tolist()) == list(range(8))
    assert dropped(saliency[:, order], pattern) <= losses[len(losses) // 10] + 1e-6


def test_mixing_finds_a_basis_that_is_nearly_sparse(monkeypatch):
    """Weights that were 2:4, in a head that has been turned a little."""
    monkeypatch.setattr(value_heads, "STEPS", 150)
    random = torch.Generator().manual_seed(0)
    values = twins.select(torch.randn(8, 64, generator=random), 2, 4)
    output = twins.select(torch.randn(64, 8, generator=random), 2, 4)
    turn = torch.linalg.matrix_exp(0.1 * torch.randn(8, 8, generator=random))
    values, output = turn @ values, output @ turn.inverse()
    (mixing,) = value_heads.find_mixing(
        value_heads.Projection(values, LayerStatistics(torch.eye(64), torch.eye(8)[None]), PRUNED),
        value_heads.Projection(output, LayerStatistics(torch.eye(8), torch.ones(64)), PRUNED),
        damping=0.3,
        seed=0,
    )
    assert dropped((mixing @ values).square(), (2, 4)) < 0.05 * dropped(values.square(), (2, 4))


@pytest.mark.parametrize("value_form, output_form", [(Form(None), PRUNED), (PRUNED, Form(None))])
def test_a_head_with_one_pruned_matrix_is_only_rotated(value_form, output_form):
    random = torch.Generator().manual_seed(0)
    values = torch.randn(8, 64, generator=random)
    output = torch.randn(64, 8, generator=random)
    (mixing,) = value_heads.find_mixing(
        value_heads.Projection(values, LayerStatistics(torch.eye(64), torch.eye(8)[None]), value_form),
        value_heads.Projection(output, LayerStatistics(torch.eye(8), torch.ones(64)), output_form),
        damping=0.3,
        seed=0,
    )
    torch.testing.assert_close(mixing @ mixing.T, torch.eye(8), atol=1e-4, rtol=0)
    before, after = (values, mixing @ values) if value_form.pattern else (output, output @ mixing.T)
    assert dropped(after.square(), (2, 4)) < dropped(before.square(), (2, 4))


@pytest.mark.slow
def test_a_run_is_plain_2_4_spares_ignored_layers_and_resumes(tmp_path, cli):
    source = tiny.make_model(tmp_path / "source", attention_bias=True, mlp_bias=True, num_hidden_layers=3)
    settings = {"rearrange": True, "ignore": "layers.1.mlp.up_proj", "shards": 1}
    run = tiny.run_jobs(source, tmp_path / "results", **settings)
    moved = {(row["block"], row["layer"]) for row in run.record("merge", "layers.json") if row.get("rearranged")}
    assert len(moved) == 3 * 5 - 3 and (1, "mlp.down_proj") not in moved
    cli("export", run.model, "--output", tmp_path / "hf")
    before, after = load_file(source / "model.safetensors"), load_file(tmp_path / "hf/model.safetensors")
    assert torch.equal(before["model.layers.1.mlp.up_proj.weight"], after["model.layers.1.mlp.up_proj.weight"])
    assert (after["model.layers.0.self_attn.o_proj.weight"].view(-1, 4) != 0).sum(1).max() == 2

    whole = run.model.read_bytes()
    for path in (run.model, *(run.folder("prune") / name for name in ("receipt.json", "shard.json", "block-2.part"))):
        path.unlink()
    assert tiny.run_jobs(source, tmp_path / "results", "merge", **settings).model.read_bytes() == whole


@pytest.mark.slow
def test_a_run_stores_the_biases_that_moved_with_their_rows(tmp_path):
    """31:32 prunes so little that the KL divergence is about 1e-5. Biases left unmoved would raise it above 1e-3."""
    sizes = {"num_hidden_layers": 3, "intermediate_size": 64}
    source = tiny.make_model(tmp_path / "source", attention_bias=True, mlp_bias=True, **sizes)
    run = tiny.run_jobs(source, tmp_path / "results", "evaluate", rearrange=True, sparsity="31:32")
    assert sum(bool(row.get("rearranged")) for row in run.record("merge", "layers.json")) == 3 * 5
    assert run.record("evaluate", "quality.json")["kl_divergence"] < 2e-4


def test_a_goal_rearranges_unless_it_is_told_not_to():
    def stored(**settings):
        return parse_recipes(settings)[0].compression().as_json().get("rearrange")

    assert [stored(), stored(rearrange="yes"), stored(max_size=0.5), stored(max_size=0.5, rearrange=False)] == [
        None,
        True,
        True,
        None,
    ]
    assert stored(max_size=0.5, sparsity="none") is None
    with pytest.raises(TensorbitError, match="rearrange needs the calibration text"):
        stored(rearrange=True, method="magnitude")
    with pytest.raises(TensorbitError, match="true or false"):
        stored(rearrange="maybe")
