"""The stages that fetch from the Hub: the model, and a data set."""

from dataclasses import replace
from pathlib import Path

from tensorbit.artifacts import file_digest
from tensorbit.models.source import open_source
from tensorbit.pipeline.inputs import SourceFolder, dataset_files
from tensorbit.pipeline.making import DatasetSettings, DownloadSettings
from tensorbit.planning.inventory import TensorShape
from tensorbit.provenance import HashedFile, ListedFile, Source
from tensorbit.records import Record
from tensorbit.stages.context import JobContext


class Manifest(Record):
    """source.json"""

    source: Source
    tensors: dict[str, TensorShape]


def download(job: JobContext[DownloadSettings]) -> None:
    """Fetch the weights, unless they are the user's own, and record what they are."""
    identity = job.settings.source
    paths = []
    files = {}
    for folder in job.request.model.folders:
        path = Path(folder.path) if folder.path else _fetch(folder, job.output.with_name("files") / folder.place)
        paths.append(path)
        for name, listed in folder.identity.files.items():
            files[str(Path(folder.place, name))] = _hashed(path / name, listed)
    store = open_source(*paths)
    source = Source(name=identity.name, revision=identity.revision, files=files)
    if identity.base:
        source = source.replace(base=identity.base)
    if store.notes:
        source = source.replace(notes=store.notes)
    shapes = {name: TensorShape(dtype=entry.dtype, shape=entry.shape) for name, entry in store.entries.items()}
    manifest = Manifest(source=source, tensors=shapes)
    manifest.write(job.output / "source.json")


def _fetch(folder: SourceFolder, path: Path) -> Path:
    from tensorbit import hub

    repository = hub.Repository(folder.identity.name, str(folder.identity.revision))
    repository.fetch_all(folder.identity.files | folder.licence_files, path)
    return path


def _hashed(path: Path, listed: ListedFile) -> HashedFile:
    return HashedFile(size=listed.size, sha256=listed.etag if listed.etag_is_sha256 else file_digest(path))


def dataset(job: JobContext[DatasetSettings]) -> None:
    from tensorbit.hub import datasets

    text = job.settings.text
    address = datasets.parse(str(text.address))
    repository = replace(address.repository, revision=str(text.revision))
    files = text.files or {str(address.file): ListedFile.model_validate(text.as_json())}
    for name, (file, listed) in zip(dataset_files(text), sorted(files.items()), strict=True):
        repository.fetch(file, listed, job.output / name)
