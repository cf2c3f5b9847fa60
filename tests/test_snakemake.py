"""What Snakemake's users expect of any workflow."""

import os
import re

import pytest
import tiny

from tensorbit import TensorbitError


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.slow
def test_a_file_or_a_stage_as_the_target(finished, llama, tmp_path):
    name, results = finished.model.relative_to(finished.results), tmp_path / "results"
    assert tiny.run_jobs(llama, results, flags=["--nocolor", "download"]).ran == ["check", "download"]
    assert set(tiny.run_jobs(llama, results, flags=["--nocolor", "prune"]).ran) == {
        "windows",
        "calibrate",
        "plan",
        "prune",
    }
    for target in (f"results/{name}", results / name, "model"):
        run = tiny.run_jobs(llama, "results", flags=["--nocolor", target], cwd=tmp_path)
        assert run.ran == ["verify", "verify", "merge"] and run.model.read_bytes() == finished.model.read_bytes()
        for receipt in (run.model, *results.rglob("verified.json")):
            receipt.unlink()
    with pytest.raises(TensorbitError, match="need no gradients job"):
        tiny.run_jobs(llama, results, flags=["--nocolor", "gradients"])


@pytest.mark.slow
def test_forcing_remakes_only_what_is_asked_for(finished, llama, results):
    blocks = {path: path.stat().st_ino for path in results.rglob("block-*")}
    assert tiny.run_jobs(llama, results, "download", ["-F"]).made == ["check", "download"]
    assert tiny.run_jobs(llama, results).ran == []
    model = results / finished.model.relative_to(finished.results)
    assert tiny.run_jobs(llama, results, flags=["-f", model]).made == ["merge"]
    assert blocks == {path: path.stat().st_ino for path in results.rglob("block-*")}
    again = tiny.run_jobs(llama, results, flags=["-R", "prune"])
    assert again.made == ["prune", "prune"] and {"merge", "report"} <= set(again.ran)  # the same bytes need no more
    assert tiny.run_jobs(llama, results, flags=["-F"]).made.count("prune") == 2
    assert model.read_bytes() == finished.model.read_bytes() and not list(results.glob(".work/**/*.part"))


def test_a_dry_run_gives_true_reasons_and_changes_nothing(llama, results, capsys):
    (results / "inputs.json").write_text("a user's own")
    os.truncate(next(results.rglob("quality.json")), 0)
    before = contents(results)
    tiny.run_jobs(llama, ".", flags=["-n"], cwd=results, prompt="New")
    brief = capsys.readouterr()
    steps = "3 to do, and 13 finished: check that the model runs, evaluate the compressed model, write the report"
    assert steps in " ".join(brief.out.split()) and len(brief.out.splitlines()) <= 7
    assert re.fullmatch(r"\S+quality.json is damaged, so evaluate is due again.\n", brief.err)
    tiny.run_jobs(llama, ".", flags=["-n", "--verbose"], cwd=results, prompt="New")
    printed = "".join(capsys.readouterr())
    reasons = dict(re.findall(r"rule (\w+):\n(?:    .*\n)*?    reason: (.*)", printed))
    assert reasons.keys() == {"smoke", "evaluate", "report", "all"} and "Missing output" in reasons["smoke"]
    assert "quality.json is damaged" in printed
    assert {path: held for path, held in contents(results).items() if ".snakemake" not in path.parts} == before


def test_summary_graph_and_report(finished, llama, results, tmp_path, capsys):
    run = tiny.run_jobs(llama, results, flags=["--summary"])
    assert re.search(f"{re.escape(str(run.model))}\t.*\tno update", capsys.readouterr().out)
    tiny.run_jobs(llama, results, flags=["--dag", "dot"])
    graph = capsys.readouterr().out
    rules = dict(re.findall(r'(\d+)\[label = "([a-z]+)', graph))
    edges = {(rules[a], rules[b]) for a, b in re.findall(r"(\d+) -> (\d+)", graph)}
    jobs = run.graph.jobs
    assert {(jobs[need].stage, job.stage) for job in jobs.values() for need in job.needs.values()} <= edges
    tiny.run_jobs(llama, results, flags=["--report", tmp_path / "all.html"])
    assert run.model.parent.name in (tmp_path / "all.html").read_text()


@pytest.mark.slow
def test_another_workflow_imports_this_one(finished, llama, results, tmp_path):
    settings = {**tiny.QUICK, "model": str(llama), "results": str(results)}
    (tmp_path / "Snakefile").write_text(f"""
module tensorbit:
    snakefile: {str(tiny.ROOT / "Snakefile")!r}
    config: {settings!r}

use rule * from tensorbit as tensorbit_*

rule ship:
    default_target: True
    input: rules.tensorbit_model.input
    output: "shipped.tbm"
    shell: "cp {{input}} {{output}}"
""")
    next(results.rglob("model.tbm")).unlink()
    command = [tiny.BIN / "snakemake", "--cores", 2]
    assert re.findall(r"rule (\w+):", tiny.call(command, tmp_path).stderr) == ["tensorbit_merge", "ship"]
    assert (tmp_path / "shipped.tbm").read_bytes() == finished.model.read_bytes()
    assert "Nothing to be done" in tiny.call(command, tmp_path).stderr
