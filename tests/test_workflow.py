"""Snakemake itself, in real processes."""

import os
import random
import re
import shutil
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

from tensorbit.pipeline.execute import claim_gpu

STAGES = {
    "check",
    "download",
    "windows",
    "calibrate",
    "prune",
    "verify",
    "merge",
    "smoke",
    "baseline",
    "evaluate",
    "report",
}


def planned(output):
    return set(re.findall(r"^(\w+) +\d+$", output.stdout + output.stderr, re.MULTILINE)) - {"all", "total"}


def test_random_kills_end_with_the_same_bytes(tmp_path):
    source = tiny.make_model(tmp_path / "my modèle {x}", num_hidden_layers=8)
    settings = {"calibration": tiny.make_text(tmp_path / "a.txt"), "evaluation": tiny.make_text(tmp_path / "b.txt", 1)}
    unbroken = tiny.run_jobs(source, tmp_path / "unbroken", "merge", **settings).model.read_bytes()
    results, chance = tmp_path / "out {é} dir", random.Random(0)
    command = tiny.workflow_command("--cores", 2, model=source, results=results, prompt="Q: 007", **settings)
    assert planned(tiny.call([*command, "-n"], tmp_path)) == STAGES and not list(results.rglob("*.part"))

    kept = {}
    for sign in (
        "windows.part",
        f"block-{chance.randrange(3)}.part",
        f"block-{chance.randrange(4, 7)}.part",
        "*model.tbm*",
    ):
        with tiny.started(command, tmp_path) as run:
            if sign == "windows.part":
                tiny.wait_for(run, lambda: (results / "plan.json").exists())
                assert "Another run is using" in tiny.call(command, tmp_path, check=False).stderr
            tiny.wait_for(run, lambda sign=sign: any(results.rglob(sign)))
            time.sleep(chance.uniform(0, 0.05))
        kept = {path: path.stat().st_mtime_ns for path in results.rglob("block-*.part")} | kept
    done = tiny.call(command, tmp_path)
    (model,) = results.rglob("model.tbm")
    assert model.read_bytes() == unbroken and all(path.stat().st_mtime_ns == then for path, then in kept.items())
    assert all(words in done.stdout for words in (str(model), "of the source", "perplexity", "Q: 007"))

    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.move(results, elsewhere / "results")
    command = tiny.workflow_command("--cores", 2, model=source, prompt="Q: 007", **settings)
    again = tiny.call(command, elsewhere)
    assert "Nothing to be done" in again.stderr + again.stdout and "model.tbm" in again.stdout
    assert planned(tiny.call([*command, "prompt=New", "-n"], elsewhere)) == {"smoke", "report"}


@pytest.mark.parametrize("setting, message", [("sparsty=2:4", "Did you mean sparsity?"), ("ignore=nothing", "nothing")])
def test_a_refusal_is_one_message(llama, tmp_path, setting, message):
    done = tiny.call([*tiny.workflow_command(model=llama), setting], tmp_path, check=False)
    last = done.stderr.splitlines()[-1]
    assert done.returncode and last.startswith("error: ") and message in last and "Traceback" not in done.stderr


def test_a_config_file_from_notepad(llama, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"model: {llama}\r\nsparsity: 4:8\r\nmethod: Magnitude\r\n", "utf-16")
    done = tiny.call([tiny.BIN / "tensorbit", "run", "--configfile", "mine.yaml", "-n"], tmp_path)
    assert planned(done) == STAGES - {"calibrate"} and any(tmp_path.glob("results/*"))


def test_parsing_the_workflow_is_light():
    script = "import sys, tensorbit.pipeline.session; print(*sys.modules)"
    assert not {"torch", "numba", "transformers"} & set(
        tiny.call([sys.executable, "-c", script], tiny.ROOT).stdout.split()
    )


def test_each_job_gets_a_gpu_of_its_own(tmp_path, monkeypatch):
    def claim():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
        return claim_gpu(tmp_path), os.environ["CUDA_VISIBLE_DEVICES"]

    first, second = claim(), claim()
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(claim)
        time.sleep(0.2)
        waited = not third.done()
        second[0].close()
    assert (first[1], second[1], third.result()[1], waited) == ("3", "5", "5", True)


def test_the_wheel_runs_outside_the_checkout(llama, tmp_path):
    tiny.call([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], tiny.ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert "tensorbit/packaged/profiles/slurm/config.yaml" in zipfile.ZipFile(wheel).namelist()
    tiny.call([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel], tmp_path)
    (work := tmp_path / "work").mkdir()
    command = tiny.workflow_command("--cores", 2, model=llama, method="magnitude", shards=1)
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    done = tiny.call([tmp_path / "site/bin/tensorbit", *command[1:]], work, **environment)
    assert str(tmp_path / "site/tensorbit/packaged/profiles/default") in done.stderr + done.stdout
    assert str(next(work.glob("results/*/*/model.tbm"))) in done.stdout
