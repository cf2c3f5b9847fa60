"""What a newcomer sees of `tensorbit run`, `list` and `clean`."""

import dataclasses
import json
import re
import shutil

import boto3
import pytest
import tiny
from test_s3 import service  # noqa: F401 (a fixture)

from tensorbit import TensorbitError
from tensorbit.artifacts import holding, try_lock
from tensorbit.recipe import Recipe, parse_recipes
from tensorbit.stages import prune


def listed(cli, results):
    return json.loads(cli("list", "--results", results, "--json").out)["runs"]


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock" and path.name != ".lock"}


def test_help_has_every_setting_and_examples_that_parse(cli):
    text = cli("run", "--help").out
    assert len(text.splitlines()) <= 42
    assert all(re.search(rf"\b{field.name}\b", text) for field in dataclasses.fields(Recipe))
    assert set(re.findall(r"^  (\w+)=", text, re.MULTILINE)) <= {field.name for field in dataclasses.fields(Recipe)}
    examples = re.findall(r"^  tensorbit run --config (.*?)  ", text, re.MULTILINE)
    size, floor, plain = (parse_recipes(dict(word.split("=") for word in line.split()))[0] for line in examples)
    assert size.goal.max_bytes and floor.goal.max_kl and not plain.goal
    assert "--forcerun" in cli("run", "--snakemake-help").out


def test_a_dry_run_foretells_the_steps_and_the_size(finished, llama, results, tmp_path, capsys):
    def foretold(folder, **settings):
        tiny.run_jobs(llama, folder, flags=["-n"], **settings)
        return " ".join(capsys.readouterr().out.split())

    fresh = foretold(tmp_path / "fresh")
    assert "16 to do: check the model" in fresh and "prune a shard (2 times)" in fresh and "disk about" in fresh
    assert re.search(r"time about [1-9].* memory about [1-9]", fresh)
    assert "size at most 70.0 kB" in foretold(tmp_path / "fresh", max_size="70kB")
    assert not (tmp_path / "fresh").exists()
    size = finished.model.stat().st_size
    (results / finished.model.relative_to(finished.results)).unlink()
    # The index and the provenance are counted at their longest, which is about 2 kB too much.
    assert float(re.search(r"size ([\d.]+) kB", foretold(results))[1]) * 1000 == pytest.approx(size, abs=2500)


def test_steps_count_what_is_left_and_call_only_pruning_pruning(llama, results, capsys):
    run = tiny.run_jobs(llama, results, "merge", sparsity="none", bits=8, method="magnitude")
    said = capsys.readouterr().err
    numbers = [f"{number} of {len(run.ran)}" for number in range(1, len(run.ran) + 1)]
    assert re.findall(r"^step (\d+ of \d+): ", said, re.MULTILINE) == numbers
    assert ": quantize shard 1 of 2\n" in said and "prun" not in said and said.startswith("Keeping ")


def test_a_run_is_listed_removed_and_made_again(finished, llama, results, cli):
    (run,) = listed(cli, results)
    model = results / finished.model.relative_to(finished.results)
    headline = finished.record("report", "headline.json")
    assert (run["model"], run["path"], run["file_bytes"]) == ("tiny-llama", str(model), model.stat().st_size)
    assert (run["kl_divergence"], run["verdict"]) == (headline["kl_divergence"], headline["verdict"])
    assert re.search(f"{run['id']} +tiny-llama .* kB .*{run['verdict']} ", cli("list", "--results", results).out)

    before = files(results)
    for name in ("", run["id"][:2], llama, results, model.parent.parent, finished.model, model.with_name("logs")):
        assert "is not a run of" in cli("clean", run["id"], name, "--results", results, status=1).err
    with holding(try_lock(results / ".lock")):
        assert "A run is using" in cli("clean", run["id"], "--results", results, status=1).err
    assert files(results) == before

    said = cli("clean", model, "--results", results).out
    assert said.startswith(f"Removed {run['id']} ") and re.search(r"kB +intermediate files +tensorbit clean", said)
    assert listed(cli, results) == [] and all(model.parent.name in str(path) for path in before - files(results))
    again = tiny.run_jobs(llama, results)
    assert again.made[0] == "plan" and model.read_bytes() == finished.model.read_bytes()


def test_unfinished_work_is_listed_and_freed_on_request(llama, results, cli, monkeypatch):
    def fail():
        raise TensorbitError("cut")

    monkeypatch.setattr(prune, "release_freed_pages", fail)
    with pytest.raises(TensorbitError, match="cut"):
        tiny.run_jobs(llama, results, method="magnitude", shards=1)
    assert [(run["recipe"], run["verdict"]) for run in listed(cli, results) if not run["finished"]] == [
        ("2of4-magnitude", None)
    ]
    assert "tensorbit clean --unfinished" in cli("clean", "--results", results).out
    assert list(results.glob(".work/**/*.part"))
    assert "unfinished work" not in cli("clean", "--unfinished", "--results", results).out
    assert not list(results.glob(".work/**/*.part"))


def test_results_folder_1_is_listed(tmp_path, cli):
    shutil.unpack_archive(tiny.ROOT / "tests/data/results-v1.tar.gz", tmp_path, filter="data")
    (run,) = listed(cli, tmp_path / "results")
    assert run["recipe"] == "sparsity=2:4 strategy=Iterative" and run["kl_divergence"] > 0 and run["file_bytes"]
    assert "holds no results" in cli("list", "--results", tmp_path / "model", status=1).err


@pytest.mark.slow
def test_attempts_at_a_floor_are_counted_and_the_kept_one_is_named(llama, results, text, cli, capsys, monkeypatch):
    monkeypatch.setattr("tensorbit.planning.from_goal.AIMS", (0.2, 40, 40))  # wasteful, and then far too bold
    run = tiny.run_jobs(llama, results, keep_dense="auto", max_kl=0.003, strategy="OneShot", shards=1)
    said = capsys.readouterr().err
    assert "attempt 2 of at most 3" in said and said.endswith("That is no better, so attempt 1 is kept.\n")
    assert said.count("Using the CPU") <= 1 and said.count("Keeping") == 1
    attempts = {one["attempt"]: one for one in listed(cli, results) if one["attempt"]}
    assert [attempts[number]["superseded"] for number in (1, 2, 3)] == [False, True, True]
    assert attempts[1]["path"] == str(run.model)

    monkeypatch.setattr("tensorbit.planning.from_goal.AIMS", (0.2, 0.9, 0.85))  # for the same goal on another text
    other = tiny.run_jobs(
        llama, results, keep_dense="auto", max_kl=0.003, strategy="OneShot", shards=1, evaluation=text
    )
    kept = {one["path"] for one in listed(cli, results) if one["attempt"] and not one["superseded"]}
    assert other.model != run.model and kept == {str(run.model), str(other.model)}


@pytest.mark.slow
@pytest.mark.usefixtures("service")
def test_a_run_in_a_bucket_is_listed_removed_and_made_again(finished, llama, tmp_path, cli, monkeypatch):
    address = "s3://listed/runs"
    bucket = boto3.resource("s3").create_bucket(
        Bucket="listed", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"}
    )
    for path in files(finished.results):
        bucket.upload_file(str(path), f"runs/{path.relative_to(finished.results)}")
    monkeypatch.chdir(tmp_path)
    (run,) = listed(cli, address)
    assert run["path"] == f"{address}/{finished.model.relative_to(finished.results)}" and run["verdict"]
    assert not list(tmp_path.rglob("*.tbm"))
    assert f"tensorbit clean --results {address}" in cli("clean", run["path"], "--results", address).out
    assert listed(cli, address) == []
    tiny.run_jobs(llama, address, "merge")
    assert listed(cli, address)[0]["file_bytes"] == run["file_bytes"]
