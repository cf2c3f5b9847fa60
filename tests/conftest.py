import shutil

import huggingface_hub
import llama_tools
import pytest
import tiny
import transformers
from loopback_hub import Hub

from tensorbit import matmul
from tensorbit.cli import main, tb_prune, tb_run

COMMANDS = {"tb-prune": tb_prune.main, "tb-run": tb_run.main}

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


@pytest.fixture(scope="session")
def llama_cpp():
    """Calls one of llama.cpp's programs, and returns what it printed."""
    folder = llama_tools.programs()
    return lambda program, *words: tiny.call([folder / program, *words], tiny.ROOT).stdout


@pytest.fixture
def text(tmp_path):
    return tiny.make_text(tmp_path / "text.txt")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Checks its exit status, and returns what it printed."""

    def run(*words, status=0):
        arguments = [str(word) for word in words]
        entry = COMMANDS[arguments.pop(0)] if arguments[0] in COMMANDS else main.main
        capsys.readouterr()
        try:
            exit_status = entry(arguments)
        except SystemExit as stop:
            exit_status = stop.code
        printed = capsys.readouterr()
        assert exit_status == status, printed
        return printed

    return run


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=300, help="cases for each container reader")
    parser.addoption(
        "--products",
        choices=["bf16", "fp32"],
        help="multiply as a processor with bf16 does, or as one with plain fp32 and no 16-bit integer products",
    )


@pytest.fixture(scope="session", autouse=True)
def forced_products(request):
    """Follows --products in this process only. Torch emulates bf16 where the processor lacks it."""
    products = request.config.getoption("--products")
    with pytest.MonkeyPatch.context() as patch:
        if products:
            cpu_has = matmul._cpu_has
            forced = {"avx512_bf16": products == "bf16"}
            patch.setattr(matmul, "_cpu_has", lambda feature: forced.get(feature, cpu_has(feature)))
            patch.setattr("tensorbit.compress.distill.products.only_avx2", lambda: False)
        yield
