"""Distillation, against plain transformers."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers

import tensorbit
from tensorbit import TensorbitError
from tensorbit.compress.distill import attention, budget
from tensorbit.compress.distill.checkpoints import Checkpoints
from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.compress.distill.saving import save_model
from tensorbit.compress.distill.sharded_model import ShardedModel
from tensorbit.compress.distill.trainer import Trainer
from tensorbit.compress.storing import read_solved
from tensorbit.formats.arrays import load_array
from tensorbit.formats.container import Container
from tensorbit.matmul import rough_dtype
from tensorbit.models.modality import Language
from tensorbit.models.network import Network
from tensorbit.models.source import open_source
from tensorbit.planning.plan import Plan
from tensorbit.provenance import Provenance
from tensorbit.recipe import parse_recipes
from tensorbit.stages import training
from tensorbit.stages.loading import load_tensor

ALONE = ProcessGroup(torch.device("cpu"))
TRAINED = {"distill_tokens": "12k", "distill_rate": 0.02}


def exported(cli, file, folder):
    cli("export", file, "--output", folder)
    return tiny.reference(folder)


def divergence(model, dense, windows):
    student = model(windows).logits.log_softmax(-1)
    teacher = dense(windows).logits.log_softmax(-1).detach()
    return torch.nn.functional.kl_div(student, teacher, log_target=True, reduction="sum") / windows.numel()


def record(run):
    return Container(run.model).provenance["distillation"]


@pytest.fixture(scope="module")
def distilled(finished, llama, tmp_path_factory):
    """The finished run, taken further."""
    folder = tmp_path_factory.mktemp("distilled")
    settings = {**TRAINED, "distill_text": tiny.make_text(folder / "train.txt", words=5000)}
    run = tiny.run_jobs(llama, shutil.copytree(finished.results, folder / "results"), **settings)
    run.settings = settings
    return run


def test_it_comes_closer_to_the_dense_model_and_prunes_nothing_again(distilled, finished, llama, cli, tmp_path):
    assert sorted(set(distilled.made)) == sorted(
        ["check", "windows", "distill", "verify_distilled", "smoke", "evaluate", "report"]
    )
    assert (distilled.model.parent / "one-shot.tbm").read_bytes() == finished.model.read_bytes()
    before, after = (exported(cli, run.model, tmp_path / name) for run, name in ((finished, "a"), (distilled, "b")))
    unseen = transformers.AutoTokenizer.from_pretrained(llama)(tiny.make_text(tmp_path / "c", 9).read_text())
    windows, dense = torch.tensor(unseen.input_ids[:512]).view(-1, 16), tiny.reference(llama)
    # The margin lies far beyond what another processor's rounding changes.
    assert divergence(after, dense, windows) < 0.7 * divergence(before, dense, windows)
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert torch.equal(old == 0, new == 0) and torch.equal(old, new) == ("embed" in name), name
    assert "polyline" in (distilled.folder("report") / "report.html").read_text()
    assert "on 12,288 tokens" in (distilled.folder("report") / "summary.txt").read_text()


@pytest.mark.parametrize(("family", "recompute"), [("gemma2", False), ("gpt2", True), ("mixtral", True)])
def test_gradients_are_autograds(family, recompute, tmp_path, cli, monkeypatch):
    """Gemma caps its logits, GPT-2 has biases and transposed matrices, and Mixtral has experts."""
    source = tiny.make_model(tmp_path / "dense", family, torch.float32)
    run = tiny.run_jobs(source, tmp_path / "results", "merge", method="magnitude", shards=1)
    windows = torch.randint(256, (3, 20), generator=torch.Generator().manual_seed(0))
    model = exported(cli, run.model, tmp_path / "pruned")
    (loss := divergence(model, tiny.reference(source), windows)).backward()

    monkeypatch.setattr("tensorbit.compress.distill.trainer.HEAD_TOKENS", 7)
    trainer = Trainer(
        Network(Container(run.model)),
        Network(open_source(source)),
        Plan.read(run.folder("plan") / "plan.json").tensors,
        windows,
        ALONE,
        recompute,
    )
    # Both sides are in fp32 on every processor, and differ only in the order of their sums.
    assert trainer.loss(windows) == pytest.approx(loss.item(), rel=1e-3)
    trainer._backward(windows, trainer._teacher_hidden(windows, None))
    for layer, (parameter, _) in trainer.matrices.items():
        wanted = model.get_parameter(layer.parameter).grad
        if layer.routed:
            wanted = wanted[int(layer.name.rpartition(".")[2])]
        elif layer.transposed:
            wanted = wanted.T
        torch.testing.assert_close(parameter.grad / windows.numel(), wanted, atol=1e-5, rtol=1e-3)
    assert len(trainer.vectors) == sum(parameter.ndim == 1 for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"bits": 4, "ignore": "*.0.mlp.*"}, {"bits": 8, "sparsity": "6:8"}])
def test_what_is_stored_is_what_was_trained(settings, text, tmp_path, cli):
    source = tiny.make_model(tmp_path / "dense", "gpt2" if settings["bits"] == 8 else "llama")
    common = {"calibration": text, "evaluation": text, "shards": 1, "distill_tokens": "24k", "distill_rate": 0.005}
    run = tiny.run_jobs(source, tmp_path / "results", "verify_distilled", **common, **settings)
    windows, held_out = (
        run.results / run.graph.of("distill")[0].needs[x] / "windows.part" for x in ("windows", "held out")
    )
    validation, trained = training.split_windows(load_tensor(windows), load_tensor(held_out), Language(), 0, "text")
    (_, first), *_, (_, last) = record(run)["curve"]
    assert last < 0.9 * first

    def stored_loss(precision):
        student = Network(Container(run.model), precision=precision)
        teacher = Network(open_source(source), precision=precision)
        forms = Plan.read(run.folder("plan") / "plan.json").tensors
        return Trainer(student, teacher, forms, validation[:1], ALONE).loss(validation)

    # Products in bf16 add a KL of their own, 6% of all of it at 8 bits. So each comparison is within one precision,
    # where only the order of sums can differ.
    assert stored_loss(rough_dtype(ALONE.device)) == pytest.approx(last, rel=1e-3)
    export = exported(cli, run.model, tmp_path / "export")
    in_transformers = divergence(export, tiny.reference(source), validation).item()
    assert stored_loss(torch.float32) == pytest.approx(in_transformers, rel=1e-3)
    assert re.search(r"read \d+\.\d times", record(run)["warnings"][0])
    barred = load_array(held_out).tolist()
    assert [row for row in load_array(windows).tolist() if row in barred]
    assert not [row for row in [*validation.tolist(), *trained.tolist()] if row in barred]


def test_a_kept_weight_that_was_rounded_to_zero_can_train(llama, tmp_path):
    run = tiny.run_jobs(llama, tmp_path / "results", "merge", method="magnitude", bits=4, sparsity="6:8", shards=1)
    start = Container(run.model)
    windows = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(0))
    forms = Plan.read(run.folder("plan") / "plan.json").tensors
    trainer = Trainer(Network(start), Network(open_source(llama)), forms, windows, ALONE)
    trainer.step(windows, rate=1.0, step=0)  # large enough to reach another level at once
    save_model(trainer, tmp_path / "trained.tbm", Provenance.model_validate(start.provenance), use_trained=True)
    trained = Container(tmp_path / "trained.tbm")
    revived = 0
    for layer in trainer.matrices:
        before = read_solved(start, layer, ALONE.device)
        after = read_solved(trained, layer, ALONE.device)
        assert torch.equal(after.mask, before.mask) and not after.weight[~before.mask].any()
        revived += after.weight[before.mask & (before.quantized.levels == 0)].count_nonzero()
    assert revived > 0


@pytest.mark.slow
def test_a_cut_run_resumes_to_the_same_bytes(distilled, llama, tmp_path, monkeypatch, capsys):
    results = shutil.copytree(distilled.results, tmp_path / "results", ignore=shutil.ignore_patterns("distill-*"))
    steps = []
    real_step = Trainer.step

    def step(trainer, windows, rate, number, batch_index):
        steps.append(number)
        if steps == list(range(6)):
            raise TensorbitError("cut")
        return real_step(trainer, windows, rate, number, batch_index)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "PAUSE", 0)
    with pytest.raises(TensorbitError, match="cut"):
        tiny.run_jobs(llama, results, "distill", **distilled.settings)
    newest = max(results.rglob("checkpoint-*.safetensors"), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:-4] + b"rot!")
    run = tiny.run_jobs(llama, results, "distill", **distilled.settings)
    assert steps[6:] == list(range(4, 12)) and run.model.read_bytes() == distilled.model.read_bytes()
    assert not list(results.rglob("checkpoint-*"))


@pytest.mark.slow
def test_a_text_that_is_read_again_costs_the_teacher_nothing(distilled, llama, tmp_path, monkeypatch):
    settings = {**TRAINED, "distill_text": tiny.make_text(tmp_path / "short.txt", words=500)}
    teacher_calls = []
    last_hidden = ShardedModel.last_hidden

    def counted(model, windows):
        if len(windows) > 1 and not torch.is_grad_enabled():  # validation takes its windows singly
            teacher_calls[-1] += 1
        return last_hidden(model, windows)

    monkeypatch.setattr(ShardedModel, "last_hidden", counted)
    runs = []
    for name in ("cached", "computed"):
        teacher_calls.append(0)
        runs.append(tiny.run_jobs(llama, shutil.copytree(distilled.results, tmp_path / name), "distill", **settings))
        monkeypatch.setattr(training, "choose_budget", lambda *_: budget.Budget(recompute=False, cache_teacher=False))
    assert 0 < teacher_calls[0] < teacher_calls[1] / 2 and record(runs[0])["applied"]
    assert runs[0].model.read_bytes() == runs[1].model.read_bytes()


def test_a_checkpoint_of_other_settings_is_not_used(tmp_path):
    Checkpoints(tmp_path, ALONE, "one").save({"x": torch.ones(2)}, step=3, curve=[(0, 1.5)])
    state = {"x": torch.zeros(2)}
    assert Checkpoints(tmp_path, ALONE, "other").restore(state) is None and not state["x"].any()
    facts = Checkpoints(tmp_path, ALONE, "one").restore(state)
    assert facts.step == 3 and facts.curve == [(0, 1.5)] and state["x"].all()


@pytest.mark.slow
def test_two_processes_agree_with_one(distilled, llama, tmp_path):
    results = shutil.copytree(distilled.results, tmp_path / "results")
    run = tiny.run_jobs(llama, results, "verify_distilled", **distilled.settings, distill_devices=2)
    # Two processes round their gradients apart, and Adam turns the sign of a tiny gradient into a whole step.
    np.testing.assert_allclose(record(run)["curve"], record(distilled)["curve"], rtol=0.03)
    start, one, two = (Network(Container(x)) for x in (run.model.parent / "one-shot.tbm", distilled.model, run.model))
    for layer in start.block_layers():
        moved, apart = (one.matrix(layer).float() - other.matrix(layer) for other in (start, two))
        assert apart.norm() < 0.15 * moved.norm()


@pytest.mark.slow
def test_two_processes_train_wide_layers_on_a_repeated_text(text, tmp_path):
    """With AVX2 alone, layers this large are multiplied in integers."""
    source = tiny.make_model(tmp_path / "dense", num_hidden_layers=1, hidden_size=256, intermediate_size=264)
    settings = {"distill_text": tiny.make_text(tmp_path / "short.txt", words=500), "distill_tokens": "8k"}
    settings |= {"calibration": text, "evaluation": text, "shards": 1, "method": "magnitude"}
    one, two = (
        record(tiny.run_jobs(source, tmp_path / "results", "distill", **settings, distill_devices=n)) for n in (1, 2)
    )
    assert two["curve"][-1][1] < 0.97 * two["curve"][0][1] and "read" in two["warnings"][0]
    np.testing.assert_allclose(two["curve"], one["curve"], rtol=0.01)  # as above, for one block and fewer steps


@pytest.mark.parametrize("rate", [30, 1e38])
def test_a_run_that_does_harm_hands_back_its_start(rate, distilled, finished, llama, tmp_path):
    results = shutil.copytree(distilled.results, tmp_path / "results")
    run = tiny.run_jobs(llama, results, "report", **{**distilled.settings, "distill_rate": rate})
    result = Container(run.model)
    start = Container(finished.model)
    assert all(result.hashes(name) == start.hashes(name) for name in start.entries)
    assert "one-shot weights. Lower distill_rate" in (run.folder("report") / "summary.txt").read_text()


def test_too_little_memory_is_refused_before_training(distilled, llama, tmp_path, monkeypatch):
    results = shutil.copytree(distilled.results, tmp_path / "copy")
    monkeypatch.setattr(budget, "free_memory", lambda: 100_000)
    with pytest.raises(TensorbitError, match=r"needs about .* on each device, and 100.0 kB is free"):
        tiny.run_jobs(llama, results, "distill", **{**distilled.settings, "distill_tokens": 100})


def test_counts_of_tokens():
    for written, count in {"256k": 1 << 18, "10M": 10 << 20, "1.5 K": 1536, "1e6": 10**6, "262,144": 1 << 18}.items():
        assert parse_recipes({"distill_tokens": written})[0].distill_tokens == count
    for wrong in (-1, 0.5, "2B", "many", "1,5k", math.inf, True):
        with pytest.raises(TensorbitError, match=r"distill_tokens.*such as 262144"):
            parse_recipes({"distill_tokens": wrong})


def test_the_manuals_own_trainer_ends_in_a_packed_container(finished, llama, text, tmp_path, cli, monkeypatch):
    manual = (Path(tiny.ROOT) / "docs/distillation.md").read_text()
    monkeypatch.chdir(tmp_path)
    before = exported(cli, finished.model, tmp_path / "pruned")
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {"texts": ["the cat sat", "on a mat"]})
    packed = tiny.run_jobs(tmp_path / "tuned", tmp_path / "results", "merge", method="magnitude")
    tuned, after = tiny.reference(tmp_path / "tuned"), exported(cli, packed.model, tmp_path / "again")
    for old, new, stored in zip(before.parameters(), tuned.parameters(), after.parameters(), strict=True):
        assert torch.equal(new, stored) and torch.equal(old == 0, new == 0) and not torch.equal(old, new)
    with pytest.raises(TensorbitError, match="no pruned matrix"):
        tensorbit.keep_zeros(tiny.reference(llama))


def test_zeros_survive_an_optimizer_that_mixes_weights():
    layer = torch.nn.Linear(8, 8, bias=False)
    layer.weight.data *= torch.eye(2).repeat(4, 4)
    zeros, optimizer = layer.weight == 0, torch.optim.Muon(layer.parameters())
    assert tensorbit.keep_zeros(layer) == 1
    layer(torch.randn(9, 8)).square().sum().backward()
    optimizer.step()
    assert torch.equal(layer.weight == 0, zeros)


@pytest.mark.parametrize("tokens, group, masked", [(5, 1, False), (150, 3, False), (9, 1, True)])
def test_attention_by_products_equals_torch_s(tokens, group, masked):
    query, keys, values = (torch.randn(2, heads, tokens, 8) for heads in (2 * group, 2, 2))
    mask = (torch.arange(tokens) < 6).expand(2, 1, tokens, -1) if masked else None
    wanted = torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, mask, is_causal=not masked, enable_gqa=True
    )
    torch.testing.assert_close(attention.attend(None, query, keys, values, mask)[0], wanted.transpose(1, 2))
