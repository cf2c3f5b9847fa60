"""The Slurm profile, on a real scheduler."""

import os
import re

import pytest
import slurm
import tiny


@pytest.fixture
def submit_host():
    if reason := slurm.obstacle():
        assert not os.environ.get("REQUIRE_SLURM"), reason
        pytest.skip(reason)
    with slurm.cluster() as enter:
        yield enter


def jobs(host, stage, states="all"):
    """Each job of a stage, as its id, megabytes, time limit and GPUs."""
    columns = "JobID,MinMemory,TimeLimit,tres-per-job,Comment:400"
    table = tiny.call([*host, "squeue", "-h", "-t", states, "-O", columns, "-S", "i"], "/").stdout
    return [line.split()[:4] for line in table.splitlines() if f"rule_{stage}_" in line]


@pytest.mark.slow
def test_same_bytes_after_scancel_and_a_killed_controller(submit_host, llama, text, tmp_path):
    settings = {"calibration": text, "evaluation": text, "threads": 2}
    local = tiny.run_jobs(llama, tmp_path / "local", "merge", **settings).model.read_bytes()
    flags = "--profile", "profiles/slurm", "--until", "merge", "--seconds-between-status-checks", 1
    flags += "--slurm-init-seconds-before-status-checks", 1
    command = [*submit_host, *tiny.workflow_command(*flags, model=llama, **settings)]
    command += ["--set-resources", "prune:gpu=1"]

    with tiny.started(command, tmp_path) as controller:
        tiny.wait_for(controller, lambda: len(jobs(submit_host, "prune", "running")) == 2)  # side by side
        cancelled = jobs(submit_host, "prune")[0]
        tiny.call([*submit_host, "scancel", cancelled[0]], "/")
        retry = tiny.wait_for(controller, lambda: jobs(submit_host, "prune")[2:])[0]
    assert int(re.sub(r"\D", "", retry[1])) > int(re.sub(r"\D", "", cancelled[1])) and retry[2] != cancelled[2]
    assert "gpu" in retry[3]

    tiny.call(command, tmp_path)  # beside the jobs that the killed controller left running
    assert [path.read_bytes() for path in (tmp_path / "results").rglob("model.tbm")] == [local]
    assert jobs(submit_host, "merge") and not jobs(submit_host, "download")
