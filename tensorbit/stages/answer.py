"""Put the probes to the dense model, or to model.tbm."""

from pathlib import Path

from tensorbit.artifacts import digest
from tensorbit.data.probes import load_probes
from tensorbit.errors import TensorbitError, say
from tensorbit.evaluate.answers import ask
from tensorbit.formats.container import Container
from tensorbit.models.source import open_source
from tensorbit.stages.loading import open_network


def answer(
    answers: Path, probes: str, sha256: str, device: str, model: Path | None = None, container: Path | None = None
) -> None:
    """`probes` names a file, whose probes had this `sha256` when the run began."""
    loaded_probes = load_probes(probes)
    if digest(loaded_probes) != sha256:
        raise TensorbitError(f"{probes} changed during the run. Run the same command again.")
    if container:
        result = ask(open_network(Container(container), device), loaded_probes, "probes")
    else:
        assert model is not None
        result = ask(open_network(open_source(model), device), loaded_probes, "dense probes")
    if result.skipped:
        say(f"The probes are skipped: {result.skipped}.")
    result.write(answers)
