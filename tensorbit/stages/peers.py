"""The stages that provide the files of `compare_with`: they fetch and check one, or have llama-quantize make it."""

import subprocess
from pathlib import Path

from tensorbit import hub
from tensorbit.errors import LOG, DiskFull, TensorbitError
from tensorbit.export.gguf import writer
from tensorbit.export.gguf.importance import write_importance
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.likeness import require_same_model
from tensorbit.formats.gguf.model import GgufModel
from tensorbit.models.network import Network
from tensorbit.provenance import PeerIdentity, WindowsResult
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_statistics

BASE = "base.gguf"
IMPORTANCE = "importance.gguf"


def open_peer(job: JobContext, folder: Path) -> GgufModel:
    """The user's own file stays where it is. Any other lies in `folder`."""
    first_part = min(map(Path, job.request.job.user_files), default=None) or min(folder.glob("*.[gG][gG][uU][fF]"))
    return GgufModel(GgufFile(first_part), job.open_source(), compact=True)


def peer(job: JobContext[PeerIdentity]) -> None:
    """Fetch a file unless it is the user's own, and refuse one of another model."""
    identity = job.settings
    if identity.repository:
        repository = hub.Repository(identity.repository, str(identity.revision))
        for name, listed in identity.files.items():
            repository.fetch(name, listed, job.output / Path(name).name)
    model = open_peer(job, job.output)
    require_same_model(model)
    Network(model)  # refuses one that lacks a tensor
    identity.write(job.output / "identity.json")


def peer_base(job: JobContext) -> None:
    """What llama-quantize starts from: the source as GGUF, and an importance matrix from the run's statistics."""
    source = job.open_source()
    job.output.mkdir(parents=True, exist_ok=True)
    writer.write_file(source, job.output / BASE)
    places = GgufModel(GgufFile(job.output / BASE), source).places
    network = Network(source)
    energies = {}
    for block in range(len(network.blocks)):
        for shared in load_statistics(job, network, block):
            for layer in shared.layers:
                energies[places[layer.sources[0]].name] = shared.hessian.energy.numpy().copy()
    write_importance(job.output / IMPORTANCE, energies, WindowsResult.read(job.input("windows", "windows.json")).record)


def peer_quantize(job: JobContext[PeerIdentity]) -> None:
    (program,) = job.request.job.user_files
    type_name = job.settings.name
    file = job.output / f"{type_name}.gguf"
    job.output.mkdir(parents=True, exist_ok=True)
    # From the base's folder, since the file keeps the importance matrix's path as it is given.
    command = [program, "--imatrix", IMPORTANCE, BASE, str(file), type_name, str(job.threads)]
    done = subprocess.run(command, cwd=job.input("base"), capture_output=True, text=True, errors="replace")
    printed = done.stdout + done.stderr
    LOG.warning("%s", printed)
    if done.returncode == 0:
        return
    if "iostream error" in printed:
        raise DiskFull
    cause = next((line for line in printed.splitlines() if "failed" in line), f"exit status {done.returncode}")
    raise TensorbitError(f"{program} could not make {type_name} ({cause.strip()[:300]}). Choose another type.")
