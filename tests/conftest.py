import shutil

import huggingface_hub
import pytest
import tiny
import transformers
from loopback_hub import Hub

from tensorbit.cli import main, tb_prune, tb_run

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Shared between tests, which must not change it."""
    return tiny.make_model(tmp_path_factory.mktemp("source") / "tiny-llama", chat=True, num_hidden_layers=4)


@pytest.fixture(scope="session")
def finished(llama, tmp_path_factory):
    """A whole run of the default strategy. Shared too."""
    return tiny.run_jobs(llama, tmp_path_factory.mktemp("finished"))


@pytest.fixture
def results(finished, tmp_path):
    """That run, copied to another path with new times and without `.snakemake/`."""
    return shutil.copytree(finished.results, tmp_path / "copy", copy_function=shutil.copy)


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = Hub(shutil.copytree(llama, tmp_path / "served"))
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "hf_someoneElse")
    yield server
    server.close()


@pytest.fixture
def text(tmp_path):
    return tiny.make_text(tmp_path / "text.txt")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Checks its exit status, and returns what it printed."""

    def run(*words, status=0):
        entry = {"tb-prune": tb_prune.main, "tb-run": tb_run.main}.get(words[0])
        capsys.readouterr()
        try:
            found = (entry or main.main)([str(word) for word in words[bool(entry) :]])
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed
        return printed

    return run


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=300, help="cases for each container reader")
