"""What reruns after each kind of change, and that the result is never stale."""

import errno
import os
import random
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny

from tensorbit import TensorbitError
from tensorbit.compress.block import BlockPruner
from tensorbit.formats.writer import Writer
from tensorbit.pipeline import resources
from tensorbit.recipe import parse_recipes
from tensorbit.stages import prune

OWN = {"prune", "verify", "merge", "smoke", "evaluate", "report"}


@pytest.fixture
def results(finished, tmp_path):
    """A finished run, copied to another path."""
    return shutil.copytree(finished.results, tmp_path / "copy")


@pytest.mark.parametrize(
    "change, stages",
    [
        ({}, set()),
        ({"threads": 1}, set()),
        ({"prompt": "Another"}, {"smoke", "report"}),
        ({"strategy": "OneShot"}, OWN),
        ({"sparsity": "4:8"}, {"check", *OWN}),
        ({"shards": 3}, {"calibrate", *OWN}),
        ({"evaluation_samples": 3}, {"check", "windows", "baseline", "evaluate", "report"}),
    ],
)
def test_a_change_reruns_only_what_it_touches(llama, results, change, stages):
    assert set(tiny.run_jobs(llama, results, **change).ran) == stages
    assert tiny.run_jobs(llama, results).ran == []


def test_a_sweep_gives_one_table(llama, results):
    run = tiny.run_jobs(llama, results, sparsity=["2:4", "1:4"], strategy=["OneShot", "Iterative"])
    table = pd.read_csv(run.folder("compare") / "comparison.tsv", sep="\t")
    assert run.ran.count("merge") == 3 and not {"download", "windows", "calibrate", "baseline"} & set(run.ran)
    assert table["sparsity"].tolist() == ["2:4", "2:4", "1:4", "1:4"]
    assert table["kl_divergence"][:2].max() < table["kl_divergence"][2:].min()


@pytest.mark.parametrize("seed", range(2))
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
        assert (kept.folder("report") / "summary.txt").read_text() == (
            fresh.folder("report") / "summary.txt"
        ).read_text()


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "stage, file",
    [
        ("download", "source.json"),
        ("windows", "windows.part"),
        ("calibrate", "states-2.part"),
        ("prune", "block-0.part"),
        ("verify", "receipt.json"),
        ("merge", "model.tbm"),
        ("baseline", "final.part"),
        ("report", "report.html"),
    ],
)
def test_a_damaged_artifact_is_rebuilt(finished, llama, results, stage, file):
    for damage in (os.unlink, lambda path: os.truncate(path, 0), flip):
        damage(results / finished.plan.of(stage)[0].folder / file)
        run = tiny.run_jobs(llama, results)
        assert run.ran[0] == stage and run.model.read_bytes() == finished.model.read_bytes()
        assert tiny.run_jobs(llama, results).ran == []


def test_clean_causes_no_rerun(finished, llama, results, cli):
    assert "Freed 0 B" not in cli("clean", "--results", results).out
    assert not [*results.rglob("block-*"), *results.rglob("states-*")]
    assert tiny.run_jobs(llama, results).ran == []
    assert tiny.run_jobs(llama, results, prompt="New").ran == ["smoke", "report"]
    assert tiny.run_jobs(llama, results, strategy="OneShot").ran[0] == "calibrate"
    tiny.run_jobs(llama, results).model.unlink()
    assert tiny.run_jobs(llama, results).model.read_bytes() == finished.model.read_bytes()
    assert "holds no results" in cli("clean", "--results", llama, status=1).err


@pytest.mark.parametrize("strategy, snapshot_seconds", [("Iterative", 0), ("Iterative", 999), ("BlockOBS", 999)])
def test_a_full_disk_loses_one_block(llama, tmp_path, monkeypatch, strategy, snapshot_seconds):
    settings = {"until": "merge", "shards": 1, "strategy": strategy}
    unbroken = tiny.run_jobs(llama, tmp_path / "unbroken", **settings).model.read_bytes()
    solved, solve, write = [], BlockPruner.run, Writer._write

    def write_unless_full(self, array):
        if solved == [0, 1, 2]:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, array)

    monkeypatch.setattr(prune, "SNAPSHOT_SECONDS", snapshot_seconds)
    monkeypatch.setattr(BlockPruner, "run", lambda self, *states: solved.append(self.block) or solve(self, *states))
    monkeypatch.setattr(Writer, "_write", write_unless_full)
    with pytest.raises(TensorbitError, match="The disk is full"):
        tiny.run_jobs(llama, tmp_path / "broken", **settings)
    assert tiny.run_jobs(llama, tmp_path / "broken", **settings).model.read_bytes() == unbroken
    assert solved == [0, 1, 2, 2, 3]


def test_space_is_estimated_first(finished, tmp_path, monkeypatch):
    used = sum(path.stat().st_size for path in finished.results.rglob("*") if path.suffix in (".part", ".tbm"))
    arguments = tmp_path, finished.plan, parse_recipes(tiny.QUICK)[0], finished.plan.jobs
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * used))
    resources.require_space(*arguments)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=used // 2))
    with pytest.raises(TensorbitError, match="the remaining work needs about"):
        resources.require_space(*arguments)
