"""What Snakemake reruns after each kind of change, and that the result is never stale."""

import errno
import os
import random
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
import torch

import tensorbit
from tensorbit import TensorbitError, artifacts
from tensorbit.artifacts import read_json, read_sealed, write_sealed
from tensorbit.compress.block import BlockPruner
from tensorbit.formats.writer import Writer
from tensorbit.pipeline import definitions, resources
from tensorbit.pipeline.costs import Workload
from tensorbit.recipe import parse_recipes
from tensorbit.stages import prune
from tensorbit.writing import own_text

OWN = {"plan", "prune", "verify", "merge", "smoke", "evaluate", "report"}


@pytest.fixture
def solved(monkeypatch):
    """The blocks that are solved, in order. A test may set `solved.during`."""

    class Blocks(list):
        during = staticmethod(lambda: None)

    def run(self, *states, solve=BlockPruner.run):
        blocks.append(self.block)
        blocks.during()
        return solve(self, *states)

    blocks = Blocks()
    monkeypatch.setattr(BlockPruner, "run", run)
    return blocks


@pytest.mark.parametrize(
    "change, stages",
    [
        ({}, set()),
        ({"threads": 1}, set()),
        ({"prompt": "Another"}, {"smoke", "report"}),
        ({"strategy": "OneShot"}, OWN),
        ({"sparsity": "4:8"}, {"check", *OWN}),
        ({"bits": 4}, OWN),
        ({"shards": 3}, {"calibrate", *OWN}),
        ({"evaluation_samples": 3}, {"check", "windows", "baseline", "evaluate", "report"}),
    ],
)
def test_a_change_reruns_only_what_it_touches(llama, results, change, stages):
    assert set(tiny.run_jobs(llama, results, **change).ran) == stages
    assert tiny.run_jobs(llama, results).ran == []


def test_a_sweep_gives_one_table(llama, results, capsys):
    run = tiny.run_jobs(llama, results, sparsity=["2:4", "1:4"], strategy=["OneShot", "Iterative"])
    table = pd.read_csv(run.folder("compare") / "comparison.tsv", sep="\t")
    assert run.ran.count("merge") == 3 and not {"download", "windows", "calibrate", "baseline"} & set(run.ran)
    assert table["sparsity"].tolist() == ["2:4", "2:4", "1:4", "1:4"]
    assert table["kl_divergence"][:2].max() < table["kl_divergence"][2:].min()
    printed = capsys.readouterr()
    assert ": prune shard 2 of 2 (sparsity=1:4 strategy=OneShot)\n" in printed.err
    summaries = printed.out.partition("\ncomparison ")[0]
    assert "recipe      sparsity=2:4 strategy=Iterative\n" in summaries and "\ntry " not in summaries


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1))
def test_no_sequence_of_changes_leaves_a_stale_result(tmp_path, seed):
    chance, settings = random.Random(seed), {"calibration": tiny.make_text(tmp_path / "text"), "strategy": "OneShot"}
    source = tiny.make_model(tmp_path / "source")

    def in_place(path, write):
        """With its old time stamp, as `cp -p` and rsync leave it."""
        before = path.stat()
        write()
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = [
        lambda: in_place(source / "model.safetensors", lambda: tiny.make_model(source, seed=chance.randrange(1, 9))),
        lambda: in_place(tmp_path / "text", lambda: tiny.make_text(tmp_path / "text", chance.randrange(1, 9))),
        lambda: settings.update(damping=chance.choice([0.1, 1])),
        lambda: settings.update(shards=chance.choice([1, 5])),
        lambda: settings.update(seed=chance.randrange(1, 9), sequence_length=12),
        lambda: settings.update(ignore="*.up_proj"),
    ]
    tiny.run_jobs(source, tmp_path / "results", **settings)
    for step, change in enumerate(chance.sample(changes, len(changes))):
        change()
        kept, fresh = (tiny.run_jobs(source, tmp_path / name, **settings) for name in ("results", str(step)))
        assert kept.model.read_bytes() == fresh.model.read_bytes()
        assert summary_without_speed(kept) == summary_without_speed(fresh)


def summary_without_speed(run):
    return re.sub(r"(?m)^speed .*", "", (run.folder("report") / "summary.txt").read_text())


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage, file",
    [
        ("download", "source.json"),
        ("windows", "windows.part"),
        ("calibrate", "states-2.part"),
        ("plan", "plan.json"),
        ("prune", "block-0.part"),
        ("verify", "receipt.json"),
        ("merge", "model.tbm"),
        ("baseline", "final.part"),
        ("report", "report.html"),
    ],
)
def test_a_damaged_artifact_is_rebuilt(finished, llama, results, stage, file):
    path = results / finished.graph.of(stage)[0].folder / file
    spare = stage in ("calibrate", "prune")  # deleting those is what `clean` does
    for damage in (lambda path: os.truncate(path, 0), flip, *[os.unlink][spare:]):
        damage(path)
        run = tiny.run_jobs(llama, results)
        assert run.made[0] == stage and run.model.read_bytes() == finished.model.read_bytes()
        assert "prune" not in run.made[1:] and path.stat().st_size
    assert tiny.run_jobs(llama, results).ran == []


def test_damage_is_mended_while_the_check_is_due_too(finished, llama, results):
    """As after an upgrade, which brings a new version of the check."""
    for stage, file in (("check", "receipt.json"), ("prune", "block-0.part")):
        flip(results / finished.graph.of(stage)[0].folder / file)
    run = tiny.run_jobs(llama, results)
    assert run.made[:2] == ["check", "prune"] and tiny.run_jobs(llama, results).ran == []


def test_an_input_that_comes_out_differently_leaves_no_stale_result(finished, llama, results, monkeypatch):
    """As sampled text does on another processor."""
    monkeypatch.setattr(own_text, "sample_windows", lambda *_: torch.full((8, 16), 7))
    (results / finished.graph.of("windows")[0].folder / "windows.part").unlink()
    tiny.run_jobs(llama, results, "windows")
    run = tiny.run_jobs(llama, results)
    assert set(run.made) >= OWN - {"plan"} and run.model.read_bytes() != finished.model.read_bytes()


def test_a_new_version_of_merge_only_merges_again(llama, results, monkeypatch):
    monkeypatch.setitem(definitions.STAGES, "merge", replace(definitions.STAGES["merge"], version=2))
    assert tiny.run_jobs(llama, results).made == ["merge"]


def test_clean_causes_no_rerun(finished, llama, results, cli):
    assert "Freed 0 B" not in cli("clean", "--results", results).out
    assert not [*results.rglob("block-*"), *results.rglob("states-*")]
    assert tiny.run_jobs(llama, results).ran == []
    assert tiny.run_jobs(llama, results, prompt="New").ran == ["smoke", "report"]
    sweep = tiny.run_jobs(llama, results, strategy="Iterative,OneShot")
    assert "calibrate" in sweep.ran and sweep.ran.count("merge") == 1
    sweep.model.unlink()
    assert tiny.run_jobs(llama, results).model.read_bytes() == finished.model.read_bytes()
    assert "holds no results" in cli("clean", "--results", llama, status=1).err


def test_clean_keeps_the_only_good_copy_and_writes_nothing(finished, results, cli, monkeypatch):
    monkeypatch.setattr(artifacts, "atomic", None)  # as on a full disk
    os.truncate(next(results.rglob("model.tbm")), 999)
    assert "its shards are kept" in cli("clean", "--results", results).err
    assert len(list(results.rglob("block-*"))) == 4 and not list(results.rglob("states-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy, bits, snapshot_seconds",
    [("Iterative", 16, 0), ("Iterative", 4, 999), ("BlockOBS", 16, 999), ("BlockOBS", 8, 999)],
)
def test_a_full_disk_loses_one_block(llama, tmp_path, monkeypatch, solved, strategy, bits, snapshot_seconds):
    settings = {"until": "merge", "shards": 1, "strategy": strategy, "bits": bits}
    unbroken = tiny.run_jobs(llama, tmp_path / "unbroken", **settings).model.read_bytes()
    solved.clear()

    def write_unless_full(self, array, write=Writer._write):
        if solved == [0, 1, 2]:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, array)

    monkeypatch.setattr(prune, "SNAPSHOT_SECONDS", snapshot_seconds)
    monkeypatch.setattr(Writer, "_write", write_unless_full)
    with pytest.raises(TensorbitError, match=r"^The disk is full.*kept\.$"):
        tiny.run_jobs(llama, tmp_path / "broken", **settings)
    assert tiny.run_jobs(llama, tmp_path / "broken", **settings).model.read_bytes() == unbroken
    assert solved == [0, 1, 2, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("restored_at_once", [False, True])
def test_weights_that_are_swapped_during_prune_never_reach_the_model(
    finished, llama, tmp_path, solved, restored_at_once
):
    weights = shutil.copytree(llama, tmp_path / llama.name) / "model.safetensors"
    other = tiny.make_model(tmp_path / "other", seed=1, num_hidden_layers=4) / "model.safetensors"

    def replace_with(source):
        """In place and with the old time, as `cp -p` does."""
        before = weights.stat()
        with weights.open("r+b") as file:
            file.write(source.read_bytes())
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    def swap():
        if len(solved) == 2:
            replace_with(other)
            if restored_at_once:
                replace_with(llama / weights.name)

    solved.during = swap
    if not restored_at_once:
        with pytest.raises(TensorbitError, match=r"model\.safetensors changed during the run"):
            tiny.run_jobs(weights.parent, tmp_path / "results", "merge")
        replace_with(llama / weights.name)
    run = tiny.run_jobs(weights.parent, tmp_path / "results", "merge")
    assert run.model.read_bytes() == finished.model.read_bytes() and len(solved) == 5


@pytest.mark.slow
def test_a_job_guards_only_what_it_reads(llama, text, tmp_path, solved):
    solved.during = text.touch
    tiny.run_jobs(llama, tmp_path / "results", evaluation=text)
    assert sorted(solved) == [0, 1, 2, 3]


def test_an_unexpected_exception_is_in_the_job_s_log(llama, tmp_path, solved):
    solved.during = lambda: 1 / 0
    with pytest.raises(TensorbitError, match=r"prune failed: ZeroDivisionError.*logs/prune-\S+log has the details"):
        tiny.run_jobs(llama, tmp_path, shards=1)
    assert "1 / 0" in next(tmp_path.rglob("prune-*.log")).read_text()


def test_results_folder_1_is_taken_over(tmp_path, solved):
    """The release of commit 5f348b0 made this folder from a random model. It never changes."""
    shutil.unpack_archive(tiny.ROOT / "tests/data/results-v1.tar.gz", tmp_path, filter="data")
    settings = {"calibration": tmp_path / "text.txt", "calibration_samples": 4}
    (model,) = tmp_path.rglob("model.tbm")
    released = model.read_bytes()
    run = tiny.run_jobs(tmp_path / "model", tmp_path / "results", **settings)
    assert run.model == model and not {"download", "calibrate", "prune", "merge"} & set(run.ran)

    for path in (model, *(run.folder("prune", 1) / name for name in ("receipt.json", "shard.json"))):  # as if killed
        path.unlink()
    tiny.run_jobs(tmp_path / "model", tmp_path / "results", **settings)
    assert model.read_bytes() == released and solved == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["results-v2", "results-v2-plans"])
def test_later_released_results_are_kept_and_only_what_rounds_is_made_again(name, cli, tmp_path, monkeypatch):
    """The releases of commits 285bf76 and 45a3777 made these folders from a random model. They never change."""
    shutil.unpack_archive(tiny.ROOT / f"tests/data/{name}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = read_json(tmp_path / "expected.json")
    models = {path: path.read_bytes() for path in tmp_path.rglob("model.*") if path.suffix in (".tbm", ".gguf")}
    listed = cli("list").out
    assert listed.count("close") == len(expected["configs"]) and len(listed.splitlines()) == 1 + len(expected["scores"])
    rounded, pruned = (tiny.inline.snakemake(["run", "--config", *config]).made for config in expected["configs"])
    assert "merge" in rounded and "merge" not in pruned and "download" not in rounded + pruned
    assert all(path.read_bytes() == before for path, before in models.items())
    for file, scores in expected["scores"].items():
        found = tensorbit.load(file).score("the cat", " sat on")
        assert found == pytest.approx(scores, abs=5e-3)  # a rounded input may tip on another processor
    for file in (path for path in models if path.suffix == ".gguf"):
        cli("eval", file, "--against", "model", "--probes=none", "--samples=2", "--sequence-length=16", "--max-kl=0.1")


@pytest.mark.slow
def test_a_state_space_model_of_the_first_release_is_pruned_again(solved, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "time_step_rank": 4}
    source = tiny.make_model(tmp_path / "source", "mamba", **tiny.COMMON, **sizes)
    first = tiny.run_jobs(source, tmp_path / "results", "merge")
    assert tiny.run_jobs(source, tmp_path / "results", "merge").made == []
    for path in first.results.rglob("receipt.json"):  # that release's have no version
        write_sealed(path, {key: value for key, value in read_sealed(path).items() if key != "version"})
    solved.clear()
    again = tiny.run_jobs(source, tmp_path / "results", "merge")
    assert sorted(solved) == [0, 1] and "download" not in again.made


def test_space_is_estimated_first(finished, tmp_path, monkeypatch):
    used = sum(path.stat().st_size for path in finished.results.rglob("*") if path.suffix in (".part", ".tbm"))
    arguments = tmp_path, Workload.of(finished.graph, parse_recipes(tiny.QUICK)[0]), finished.graph.jobs
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * used))
    resources.require_space(*arguments)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=used // 2))
    with pytest.raises(TensorbitError, match="the remaining work needs about"):
        resources.require_space(*arguments)
