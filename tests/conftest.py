import pytest
import tiny
import transformers

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Shared between tests, which must not change it."""
    return tiny.make_model(tmp_path_factory.mktemp("source") / "tiny-llama", num_hidden_layers=4)


@pytest.fixture(scope="session")
def finished(llama, tmp_path_factory):
    """A whole run of the default strategy. Shared too."""
    return tiny.run_jobs(llama, tmp_path_factory.mktemp("finished"))


@pytest.fixture
def text(tmp_path):
    return tiny.make_text(tmp_path / "text.txt")
