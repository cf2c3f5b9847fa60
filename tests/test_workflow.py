"""Snakemake itself, in real processes."""

import os
import random
import re
import shutil
import signal
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

import psutil
import pytest
import tiny

from tensorbit import TensorbitError
from tensorbit.stages.job import claim_gpus

STAGES = {"check", "download", "windows", "calibrate", "plan", "prune", "verify", "merge"}
STAGES |= {"smoke", "baseline", "evaluate", "answer", "report"}


def planned(output):
    return set(re.findall(r"^(\w+) +\d+$", output.stdout + output.stderr, re.MULTILINE)) - {"all", "total"}


@pytest.mark.slow
def test_random_kills_end_with_the_same_bytes(tmp_path):
    source = tiny.make_model(tmp_path / "my modèle {x}", num_hidden_layers=8)
    settings = {"calibration": tiny.make_text(tmp_path / "a.txt"), "evaluation": tiny.make_text(tmp_path / "b.txt", 1)}
    unbroken = tiny.run_jobs(source, tmp_path / "unbroken", "merge", **settings).model.read_bytes()
    results, chance = tmp_path / "out {é} dir", random.Random(0)
    command = tiny.inline_command("--cores", 2, model=source, results=results, prompt="Q: 007", **settings)

    kept = {}
    for sign in (f"block-{chance.randrange(3)}.part", f"block-{chance.randrange(4, 7)}.part", "*model.tbm*"):
        with tiny.started(command, tmp_path) as run:
            tiny.wait_for(
                run, lambda sign=sign: [name for *_, names in os.walk(results) for name in names if fnmatch(name, sign)]
            )
            if not kept:
                with pytest.raises(TensorbitError, match="Another run is using"):
                    run.send_signal(signal.SIGSTOP)
                    tiny.run_jobs(source, results, **settings)
            time.sleep(chance.uniform(0, 0.05))
        kept = {path.name: path.stat().st_mtime_ns for path in results.rglob("block-*.part")} | kept
    done = tiny.call(command, tmp_path)
    (model,) = results.rglob("model.tbm")
    assert model.read_bytes() == unbroken
    assert kept.items() <= {path.name: path.stat().st_mtime_ns for path in results.rglob("block-*.part")}.items()
    assert all(words in done.stdout for words in (str(model), "of the source", "perplexity", "Q: 007"))

    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.move(results, elsewhere / "results")
    command = tiny.workflow_command("--cores", 2, model=source, prompt="Q: 007", **settings)
    again = tiny.call(command, elsewhere)
    assert again.stderr == "Nothing to be done.\n" and "model.tbm" in again.stdout
    assert "Building DAG" in tiny.call([*command, "--verbose"], elsewhere).stderr


@pytest.mark.slow
def test_a_refusal_is_one_message(llama, tmp_path):
    """In a folder that holds a `default`, and with a home that cannot be written."""
    (tmp_path / "default").mkdir()
    (tmp_path / "glob.yaml").write_text("shards: 2\nignore: [*.down_proj]\n")
    for extra, message in (
        (["sparsty=2:4"], "Did you mean sparsity?"),
        (["ignore=nothing"], "'nothing' matches nothing"),
        (["results=ftp://host/x"], "ftp:// is not supported"),
        (["--configfile", "nope.yaml"], "There is no config file nope.yaml"),
        (["--configfile", "glob.yaml"], r"glob.yaml, line 2 .*quote it"),
        (["--coers", "2"], "--coers"),
    ):
        command = [*tiny.workflow_command(model=llama), *extra]
        done = tiny.call(command, tmp_path, check=False, HOME="/dev/null/home", XDG_CACHE_HOME="")
        *before, last = done.stderr.splitlines()
        assert done.returncode and re.match(f"error: .*{message}", last), done.stderr
        assert all(line.startswith(("step 1 of", "Using the CPU")) for line in before), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "sign, message",
    [
        (signal.SIGINT, "Interrupted"),
        (signal.SIGKILL, "check was killed.*memory"),
        (signal.SIGSEGV, "check crashed.*Segmentation fault"),
    ],
)
def test_ctrl_c_and_a_job_that_is_killed_give_one_message(llama, tmp_path, sign, message):
    with tiny.started(tiny.workflow_command(model=llama), tmp_path) as run:
        tiny.wait_for(run, lambda: any(tmp_path.glob("results/.work/*/check-*.running")))
        job = psutil.Process(run.pid).children(recursive=True)[-1]
        if sign == signal.SIGINT:
            os.killpg(run.pid, sign)
        else:
            job.send_signal(sign)
        assert run.wait(120)
    assert re.fullmatch(f"step 1 of .*\n(.*(Killed|Segmentation).*\n)?error: {message}.*\n", run.log.read_text())


@pytest.mark.slow
def test_a_config_file_from_notepad(llama, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"model: {llama}\r\nsparsity: 4:8\r\nmethod: Magnitude\r\n", "utf-16")
    (tmp_path / "empty.yaml").touch()
    command = [tiny.BIN / "tensorbit", "run", "--configfile", "mine.yaml", "empty.yaml", "-n", "--verbose"]
    done = tiny.call(command, tmp_path)
    assert planned(done) == STAGES - {"calibrate"} and not (tmp_path / "results").exists()


def test_parsing_the_workflow_is_light():
    script = "import sys, tensorbit.driver.hooks; print(*sys.modules)"
    assert not {"torch", "numba", "transformers"} & set(
        tiny.call([sys.executable, "-c", script], tiny.ROOT).stdout.split()
    )


def test_each_job_gets_a_gpu_of_its_own(tmp_path, monkeypatch):
    def claim(count=1):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
        return claim_gpus(tmp_path, count), os.environ["CUDA_VISIBLE_DEVICES"]

    locks, both = claim(2)
    for lock in locks:
        lock.release()
    first, second = claim(), claim()
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(claim)
        time.sleep(0.2)
        waited = not third.done()
        second[0][0].release()
    assert (both, first[1], second[1], third.result()[1], waited) == ("3,5", "3", "5", "5", True)


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(llama, tmp_path):
    tiny.call([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], tiny.ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert "tensorbit/packaged/profiles/slurm/config.yaml" in zipfile.ZipFile(wheel).namelist()
    tiny.call([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel], tmp_path)
    (work := tmp_path / "work").mkdir()
    command = tiny.workflow_command("--cores", 2, model=llama, method="magnitude", shards=1)
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    done = tiny.call([tmp_path / "site/bin/tensorbit", *command[1:]], work, **environment)
    assert str(tmp_path / "site/tensorbit/packaged/Snakefile") in next(work.glob(".snakemake/log/*")).read_text()
    lines = (done.stdout + done.stderr).splitlines()
    steps = [line for line in lines if line.startswith("step ")]
    others = [line for line in lines if not line.lstrip().startswith("step ")]  # a slow step also says how far it is
    assert len(steps) == len(list(work.rglob("receipt.json"))) and len(others) <= 15, others
    assert all(float(path.read_text().split("\n")[1].split()[0]) > 0 for path in work.rglob("logs/*.tsv"))
    assert len(list(work.rglob("logs/*.tsv"))) == len(list(work.rglob("receipt.json")))
    assert str(next(work.glob("results/*/*/model.tbm"))) in done.stdout
