"""Downloads, from a loopback Hub."""

import json
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
import tiny

from tensorbit import TensorbitError
from tensorbit.hub import pin_model, repository


def weights(folder):
    return next(folder.rglob("model.safetensors")).read_bytes()


def test_a_download_survives_a_bad_hub(hub, llama, tmp_path):
    (hub.folder / "consolidated.safetensors").write_bytes(b"stray")
    hub.faults = [429, "drop", 503, "drop", "flip"]
    tiny.run_jobs("org/tiny", tmp_path / "results", "download")
    assert weights(tmp_path / "results") == weights(llama)
    names, starts = zip(*hub.downloads, strict=True)
    assert set(names) == {"model.safetensors"} and 0 == starts[1] < starts[2] == starts[3] < starts[4] > starts[5] == 0


def test_a_hub_that_stays_bad_is_refused(hub, tmp_path):
    for fault, message in (("flip", "wrong checksum"), (503, "Cannot reach the Hub.*HTTP 503")):
        hub.faults = [fault] * 20
        with pytest.raises(TensorbitError, match=message):
            tiny.run_jobs("org/tiny", tmp_path / "results", "download")
    assert not list((tmp_path / "results").rglob("*.safetensors"))


def test_a_rate_limit_is_waited_out_and_an_expired_address_renewed(hub, llama, cli, tmp_path, monkeypatch):
    pauses, hub.faults = [], ["limit", "expire"]
    monkeypatch.setattr(time, "sleep", pauses.append)
    cli("download", "--repo", "org/tiny", "--output", tmp_path / "out")
    assert weights(tmp_path / "out") == weights(llama) and pauses[0] == pytest.approx(1, abs=0.1)
    hub.faults = ["limit"] * 20
    assert "rate limit" in cli("download", "--repo", "org/tiny", "--output", tmp_path / "other", status=1).err


def test_files_arrive_together(hub, cli, tmp_path):
    (hub.folder / "model.safetensors").unlink()
    tiny.make_model(hub.folder, save={"max_shard_size": "20KB"})
    hub.faults = [barrier := threading.Barrier(3)] * 3
    cli("download", "--repo", "org/tiny", "--output", tmp_path / "out")
    assert not barrier.broken and not hub.faults


def test_the_user_s_cache_is_linked_from_and_works_offline(hub, llama, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(repository, "LARGEST_PLAIN", 0)  # so huggingface_hub fetches every file, into its cache
    cli("download", "--repo", "org/tiny", "--output", tmp_path / "out")
    huggingface_hub.hf_hub_download("org/tiny", "config.json")
    monkeypatch.setattr(repository, "LARGEST_PLAIN", 1 << 40)
    online = tiny.run_jobs("org/tiny", tmp_path / "online", "merge", method="magnitude")
    assert len(hub.downloads) == 1 and next(online.results.rglob("model.safetensors")).stat().st_nlink >= 3
    hub.close()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    offline = tiny.run_jobs("org/tiny", tmp_path / "offline", "merge", method="magnitude")
    assert offline.model.read_bytes() == online.model.read_bytes()


def test_a_cache_whose_blobs_link_on_to_xet_s_store(hub, tmp_path, monkeypatch):
    cached = {file.name: huggingface_hub.hf_hub_download("org/tiny", file.name) for file in hub.folder.iterdir()}
    blob = Path(cached["model.safetensors"]).resolve()
    shared = tmp_path / "hub-cache/blobs/ee" / ("e" * 64)
    shared.parent.mkdir(parents=True)
    blob.rename(shared)
    blob.symlink_to(shared)
    online = pin_model("org/tiny", "main")
    wrong = online.files["model.safetensors"].replace(etag=shared.name)  # as earlier releases pinned it
    assert pin_model("org/tiny", "main", online.replace(files=online.files | {"model.safetensors": wrong})) == online
    hub.close()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pin_model("org/tiny", "main").files == online.files
    assert tiny.run_jobs("org/tiny", tmp_path / "offline", "merge", method="magnitude").model.is_file()


def test_gated_and_misspelt(hub, tmp_path):
    for name, message in (("org/gated", "gated.*HF_TOKEN"), ("org/tniy", "spelling"), ("not an id", "spelling")):
        with pytest.raises(TensorbitError, match=message):
            tiny.run_jobs(name, tmp_path / "results")


@pytest.mark.slow
def test_a_finished_download_works_offline(hub, tmp_path):
    tiny.run_jobs("org/tiny", tmp_path / "results", "download")
    hub.close()
    assert "download" not in tiny.run_jobs("org/tiny", tmp_path / "results", method="magnitude", sparsity="1:4").ran
    with pytest.raises(TensorbitError, match="Cannot reach the Hub"):
        tiny.run_jobs("org/tiny", tmp_path / "elsewhere")


def test_a_new_commit_is_noticed(hub, tmp_path):
    first = tiny.run_jobs("org/tiny", tmp_path / "results", "merge", method="magnitude")
    tiny.make_model(hub.folder, seed=1)
    hub.commit = "b" * 40
    second = tiny.run_jobs("org/tiny", tmp_path / "results", "merge", method="magnitude")
    assert first.model.read_bytes() != second.model.read_bytes()


def test_an_architecture_is_refused_before_its_weights_arrive(hub, tmp_path):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "t5", "is_encoder_decoder": True}))
    with pytest.raises(TensorbitError, match="cannot be streamed"):
        tiny.run_jobs("org/tiny", tmp_path / "results")
    assert hub.downloads == []


def test_a_data_set_file(hub, llama, tmp_path):
    text = tiny.make_text(hub.folder / "part.txt")
    runs = [
        tiny.run_jobs(llama, tmp_path / "results", "windows", calibration=place)
        for place in (text, "hf://datasets/org/texts/part.txt")
    ]
    assert len({run.record("windows", "windows.json")["record"]["windows_sha256"] for run in runs}) == 1


def test_a_data_set_by_id_subset_and_split(hub, llama, tmp_path, capsys):
    for name in ("en/train-0", "en/train-1", "en/test-0", "de/train-0"):
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / f"{name}.jsonl").write_text(json.dumps({"text": f"{name} " * 9}))
    splits = {x: [{"split": split, "path": f"{x}/{split}-*"} for split in ("train", "test")] for x in ("en", "de")}
    hub.card = {"configs": [{"config_name": name, "data_files": files} for name, files in splits.items()]}
    run = tiny.run_jobs(llama, tmp_path / "r", "windows", calibration="org/texts:en", evaluation="org/texts:en:test")
    assert [len(job.settings["text"]["files"]) for job in run.graph.of("dataset")] == [2, 1]
    assert "evaluation text uses the columns text, and starts 'en/test-0" in capsys.readouterr().err
    for name, message in (("org/texts", "subset.*en, de"), ("org/texts:de:dev", "no split 'dev'")):
        with pytest.raises(TensorbitError, match=message):
            tiny.run_jobs(llama, tmp_path / "r", calibration=name)
    hub.card = None
    assert (
        len(
            tiny.run_jobs(llama, tmp_path / "r", "windows", calibration="org/texts")
            .graph.of("dataset")[0]
            .settings["text"]["files"]
        )
        == 3
    )


def test_the_download_command(hub, llama, cli, tmp_path):
    command = "download", "--repo", "org/gated", "--output", tmp_path / "out", "--token", hub.token
    assert "model.safetensors" in cli(*command, "--list-only").out
    assert "Would fetch" in cli(*command, "--dry-run").out and not (tmp_path / "out").exists()
    assert hub.token not in str(cli(*command))
    assert weights(tmp_path / "out") == weights(llama)


@pytest.mark.slow
def test_a_killed_download_resumes_and_the_token_is_never_written(hub, llama, tmp_path):
    (home := tmp_path / "home").mkdir()
    environment = {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token, "HF_HOME": str(home / "hf")}
    command, hub.faults = tiny.inline_command("--until", "download", model="org/gated"), ["hang"]
    with tiny.started(command, home, **environment) as run:
        tiny.wait_for(run, lambda: any(path.stat().st_size for path in home.rglob("*.safetensors.download")))
    done = tiny.call(command, home, **environment)
    assert [start for _, start in hub.downloads] == [0, len(weights(llama)) // 3] and weights(home) == weights(llama)
    written = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert hub.token.encode() not in written + (done.stdout + done.stderr).encode()
