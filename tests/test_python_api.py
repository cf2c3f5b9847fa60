"""`tensorbit.run`, and the JSON and exit statuses of the command that calls it."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import inline
import numpy as np
import pytest
import tiny

import tensorbit
from tensorbit import TensorbitError


@pytest.fixture
def run(llama, results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with inline.jobs():
        yield lambda **settings: tensorbit.run(**{**tiny.QUICK, "model": llama, "results": results, **settings})


def test_a_result_has_paths_figures_and_gates(run, finished, results):
    headline = finished.record("report", "headline.json")
    result = run()
    assert result.path == result.model == results / finished.model.relative_to(finished.results)
    assert result.file_bytes == result.path.stat().st_size and result.report.name == "report.html"
    assert (result.kl_divergence, result.verdict) == (headline["kl_divergence"], headline["verdict"])
    assert result.passed and result.gates == []

    missed = run(max_kl=1e-9)
    (gate,) = missed.gates
    assert (gate.name, gate.limit, gate.measured, gate.passed) == ("max_kl", 1e-9, result.kl_divergence, False)
    assert not missed.passed and "max_kl is 1e-09" in missed.missed_gates[0]
    early = run(flags=["--until", "merge"], method="magnitude")
    assert early.path.is_file() and early.kl_divergence is None


def test_a_sweep_gives_a_data_frame(run):
    table = run(bits=np.array([16, 8]))
    assert table["name"].tolist() == ["sparsity=2:4", "bits=8"]
    assert [path.stat().st_size for path in table["path"]] == table["file_bytes"].tolist()
    assert (table.attrs["folder"] / "comparison.html").is_file()


def test_bad_input_raises_and_leaves_the_process_as_it_was(run):
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    for settings, cause in (({"sparsty": "2:4"}, "Did you mean sparsity"), ({"ignore": ["no"]}, "matches nothing")):
        with pytest.raises(TensorbitError, match=cause):
            run(**settings)
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before


def test_it_runs_within_a_notebook_s_event_loop_and_in_a_thread(run, capsys):
    async def cell():
        result = run(prompt="Q: 007")
        await asyncio.sleep(0)
        return result

    assert asyncio.run(cell()).verdict and "step 1 of 2: check that the model runs" in capsys.readouterr().err
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run, prompt="New").result().verdict


def test_the_command_prints_one_object_and_its_status_tells(run, llama, results, cli):
    def command(*flags, status=0, **settings):
        return json.loads(
            cli(*tiny.words("--json", *flags, model=llama, results=results, **settings), status=status).out
        )

    result = run()
    printed = command()
    assert printed.keys() == {"ok", *vars(result)} and printed["path"] == str(result.path)
    assert command(max_kl=1e-9, status=1)["gates"][0]["passed"] is False
    assert "Did you mean" in command(bitz=4, status=2)["error"]
    sweep = command(bits="16,8")
    assert sweep["passed"] and [recipe["name"] for recipe in sweep["recipes"]] == ["sparsity=2:4", "bits=8"]
    assert command("-n", bits=4)["steps"][-1] == "write the report"


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"max_size": "1kB"}, "cannot get so small"),
        ({"target": "gguf", "bits": 8}, "cannot be exported as GGUF"),
        ({"sequence_length": 999}, "Lower it to this model's 256"),
        ({"calibration": "short.txt"}, "short.txt"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(settings, cause, run, hub, tmp_path):
    (tmp_path / "short.txt").write_text("Hi")
    with pytest.raises(TensorbitError, match=cause):
        run(model="org/tiny", results="fresh", dry_run=True, **settings)
    assert not (tmp_path / "fresh").exists() and not hub.downloads


def test_paths_with_angle_brackets(run, llama, tmp_path):
    text = tiny.make_text(tmp_path / "notes <draft>.txt")
    assert run(calibration=text, results="<results>", flags=["--until", "merge"]).path.is_file()


@pytest.mark.slow
def test_plain_snakemake_corrects_a_plan_and_enforces_a_gate(llama, results, tmp_path):
    """Its jobs run in its own process too, where the first plan is made far too cautious."""
    script = (
        "import inline, snakemake.cli, tensorbit.planning.from_goal as goal; goal.AIMS = 0.2, 0.8, 0.8\n"
        "with inline.jobs(): snakemake.cli.main()"
    )
    _, *words = tiny.words(model=llama, results=results, keep_dense="auto", max_kl=0.003, min_kept=0.5, shards=1)
    (tmp_path / "probes.tsv").write_text("prompt\tanswers\nWho?\tnobody knows\n")
    words += [f"probes={tmp_path / 'probes.tsv'}", "--cores", 2, "--snakefile", tiny.ROOT / "Snakefile", "-d", "inner"]
    done = tiny.call(
        [tiny.BIN / "python", "-c", script, *words], tmp_path, check=False, PYTHONPATH=str(tiny.ROOT / "tests")
    )
    assert "Correcting the plan: attempt 2" in done.stderr and done.stdout.count("verdict ") == 1
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("error: The model misses a gate")
    assert not (tmp_path / "inner/inner").exists()
