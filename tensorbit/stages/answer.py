"""Put the probes to the dense model, or to model.tbm."""

from pathlib import Path

from tensorbit.artifacts import digest, write_json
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
    if digest(asked := load_probes(probes)) != sha256:
        raise TensorbitError(f"{probes} changed during the run. Run the same command again.")
    store = Container(container) if container else open_source(Path(str(model)))
    found = ask(open_network(store, device), asked, "probes" if container else "dense probes")
    if "skipped" in found:
        say(f"The probes are skipped: {found['skipped']}.")
    write_json(answers, found)
