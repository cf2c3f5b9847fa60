"""Results in a bucket of moto's server, on loopback."""

import json
import re
import threading
from pathlib import Path

import boto3
import pytest
import tiny
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

from tensorbit import TensorbitError
from tensorbit.storage import open_results

SECRET = "madeUpSecretForThisTest"


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Service:
    """An upload whose key matches `stall` stops halfway, and is lost."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.stall = None
        self.uploads = []
        self.denies_head_bucket = False
        self.signatures = []
        self.stalled = threading.Event()
        self.closing = threading.Event()

    def __call__(self, request, reply):
        self.signatures.append(request.get("HTTP_AUTHORIZATION", ""))
        if self.denies_head_bucket and request["REQUEST_METHOD"] == "HEAD" and request["PATH_INFO"].count("/") == 1:
            reply("403 Forbidden", [])
            return []
        if request["REQUEST_METHOD"] == "PUT":
            self.uploads.append(request["PATH_INFO"])
            if self.stall and re.search(self.stall, request["PATH_INFO"]):
                self.stall = None
                request["wsgi.input"].read(100)
                self.stalled.set()
                self.closing.wait(600)
                reply("500 Lost", [])
                return []
        return self.moto(request, reply)


@pytest.fixture
def service(monkeypatch):
    server = make_server("127.0.0.1", 0, app := Service(), threaded=True, request_handler=Quiet)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "ACCESS_KEY_ID": "madeUpKey",
        "SECRET_ACCESS_KEY": SECRET,
        "DEFAULT_REGION": "eu-west-1",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_REGION", raising=False)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    yield app
    app.closing.set()
    server.shutdown()


@pytest.mark.slow
def test_machines_that_share_only_the_bucket(service, finished, llama, tmp_path, cli):
    address = "s3://models/my runs"
    printed = ""
    for machine, stall in enumerate((r"\.work/.*block-[13]\.part", r"runs/tiny.*/block-[02]\.part")):
        (disk := tmp_path / str(machine)).mkdir()
        service.stall = stall
        service.stalled.clear()
        with tiny.started(tiny.inline_command("--cores", 2, model=llama, results=address), disk) as run:
            tiny.wait_for(run, service.stalled.is_set)
        printed += run.log.read_text()
    tiny.run_jobs(llama, address)
    synced = [key.rpartition("/")[2] for key in service.uploads if "/.work/" in key and "block-" in key]
    assert len(synced) == 5 and len(set(synced)) == 4  # only the one that was cut off came twice

    def stored():
        return {item.key: item.get()["Body"].read() for item in boto3.resource("s3").Bucket("models").objects.all()}

    model = f"my runs/{finished.model.relative_to(finished.results)}"
    assert stored()[model] == finished.model.read_bytes()
    assert not [key for key in stored() if re.search(r"\.work.*part", key)]
    service.uploads.clear()
    (fresh := tmp_path / "fresh").mkdir()
    assert tiny.run_jobs(llama, address, cwd=fresh).ran == [] == service.uploads and not list(fresh.rglob("*.tbm"))

    boto3.client("s3").put_object(Bucket="models", Key=model, Body=bytes(len(stored()[model])))
    assert tiny.run_jobs(llama, address).made == ["merge"] and stored()[model] == finished.model.read_bytes()
    with tiny.chdir(fresh):
        assert "Freed 0 B" not in cli("clean", "--results", address).out
    assert tiny.run_jobs(llama, address).ran == [] and not [key for key in stored() if "block-" in key]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert SECRET.encode() not in b"".join([*written, *stored().values(), printed.encode()])


@pytest.mark.slow
def test_distillation_goes_on_from_the_bucket_after_a_kill(service, llama, text, tmp_path, capsys):
    settings = {"method": "magnitude", "shards": 1, "distill_tokens": "6k", "distill_text": text}
    whole = tiny.run_jobs(llama, tmp_path / "whole", "distill", **settings)
    python, script, *words = tiny.inline_command("--cores", 2, model=llama, results="s3://trained/x", **settings)
    eager = "import inline, sys, tensorbit.stages.training as t; t.CHECKPOINT_SECONDS = t.PAUSE = 0"
    command = python, "-c", f"{eager}; inline.snakemake(sys.argv[1:])", *words
    (disk := tmp_path / "lost").mkdir()
    service.stall = "checkpoint-a"  # the second
    with tiny.started(command, disk, PYTHONPATH=f"{Path(script).parent}:{tiny.ROOT}") as run:
        tiny.wait_for(run, service.stalled.is_set)
    assert tiny.run_jobs(llama, "s3://trained/x", "distill", **settings).made == ["distill"]
    stored = {item.key: item for item in boto3.resource("s3").Bucket("trained").objects.all()}
    assert "keeping 1 of 6 steps" in capsys.readouterr().err and not [key for key in stored if "checkpoint" in key]
    assert stored[f"x/{whole.model.relative_to(whole.results)}"].get()["Body"].read() == whole.model.read_bytes()


@pytest.mark.parametrize("address", ["results", "s3://reopened/results"])
def test_results_are_reopened_from_their_address_and_copies(service, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = open_results(address, tmp_path / "copies")
    results.root.mkdir(parents=True)
    (results.root / "a.txt").write_text("kept")
    results.store("a.txt")
    reopened = open_results(results.address, results.copies)
    assert reopened.root == results.root
    assert reopened.fetch("a.txt").read_text() == "kept"
    assert reopened.stamp("a.txt").size == 4
    assert reopened.stamp("a.txt") == json.loads(json.dumps(results.stamp("a.txt")))


def test_a_bucket_that_cannot_be_used(service, llama, monkeypatch):
    with pytest.raises(TensorbitError, match="with no keys") as refusal:
        tiny.run_jobs(llama, f"s3://key:{SECRET}@models/x")
    assert SECRET not in str(refusal.value)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null")
    with pytest.raises(TensorbitError, match=r"Cannot use s3://models/x.*AWS_ACCESS_KEY_ID"):
        tiny.run_jobs(llama, "s3://models/x")


def test_keys_that_may_not_see_the_bucket_are_refused_before_any_work(service, llama):
    service.denies_head_bucket = True
    with pytest.raises(TensorbitError, match="Allow s3:ListBucket on arn:aws:s3:::models with no condition"):
        tiny.run_jobs(llama, "s3://models/mine")
    assert service.uploads == []


def test_the_region_comes_from_either_variable(service, monkeypatch):
    open_results("s3://models/x").connect()
    assert "/eu-west-1/" in service.signatures[-1]
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    open_results("s3://models/x").connect()
    assert "/ap-south-1/" in service.signatures[-1]
