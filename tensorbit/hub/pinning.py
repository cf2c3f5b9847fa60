"""Which files of a model's repository are needed, and at which commit."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from pydantic import Field

from tensorbit.errors import TensorbitError, say
from tensorbit.formats.checkpoint import ADAPTER_CONFIG, licence_files, needed_files
from tensorbit.formats.store import parse_object
from tensorbit.hub.repository import TIMEOUT, Repository, Unreachable, describe_copy
from tensorbit.provenance import ListedFile
from tensorbit.records import Record


class PinnedModel(Record):
    name: str
    revision: str  # a commit
    files: dict[str, ListedFile]  # all that shape a result
    config: str  # the text of config.json, or of an adapter's own
    licence_files: dict[str, ListedFile] = Field(default={}, alias="papers")  # with the card and processor files
    chat: bool | None = None  # whether it has a chat template; None until that is looked up

    @property
    def repository(self) -> Repository:
        return Repository(self.name, self.revision)


def pin_model(name: str, revision: str, earlier: PinnedModel | None = None) -> PinnedModel:
    """The commit that a revision names now. Without the Hub, it is the `earlier` one, or that in the user's cache."""
    if earlier and _has_xet_hashes(earlier):
        earlier = None
    if earlier and earlier.revision == revision:
        return earlier
    unpinned = Repository(name, revision)
    cached_config = unpinned.cached("config.json") or unpinned.cached(ADAPTER_CONFIG)
    try:
        info = unpinned.with_retries(
            lambda: huggingface_hub.HfApi().model_info(name, revision=revision, timeout=5 if earlier else TIMEOUT),
            attempts=1 if earlier or cached_config else 5,
        )
    except TensorbitError as error:
        pinned = earlier or _from_cache(name, cached_config)
        if pinned is None:
            raise
        cause = "cannot be reached" if isinstance(error, Unreachable) else "refuses the request"
        origin = "as before" if earlier else "as cached"
        say(f"The Hub {cause}; using {name} at {pinned.revision[:12]}, {origin}.")
        return pinned
    if earlier and earlier.revision == info.sha:
        return earlier
    repository = Repository(name, str(info.sha))
    return _pinned(repository, {file.rfilename for file in info.siblings or []}, repository.describe)


def _has_xet_hashes(pinned: PinnedModel) -> bool:
    """Earlier releases took the name at the end of a cached file's links for its checksum. No file has that one."""
    for name, listed in pinned.files.items():
        copy = pinned.repository.cached(name)
        if copy and copy.is_symlink() and copy.resolve().name == listed.etag != copy.readlink().name:
            return True
    return False


def _from_cache(name: str, config: Path | None) -> PinnedModel | None:
    """None unless the snapshot that has this config.json holds all the weights."""
    if config is None:
        return None
    snapshot = config.parent
    commit = snapshot.name
    present = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    with suppress(TensorbitError):
        return _pinned(Repository(name, commit), present, lambda file: describe_copy(snapshot / file, commit))
    return None


def _pinned(repository: Repository, present: set[str], describe: Callable[[str], ListedFile]) -> PinnedModel:
    name = repository.name
    needed = needed_files(name, present, lambda file: repository.read_small(file, describe(file)))
    files = {file: describe(file) for file in needed}
    config_name = ADAPTER_CONFIG if ADAPTER_CONFIG in files else "config.json"
    config = parse_object(repository.read_small(config_name, files[config_name]), f"{config_name} of {name}")
    return PinnedModel(
        name=name,
        revision=repository.revision,
        files=files,
        config=json.dumps(config),
        papers={file: describe(file) for file in licence_files(present)},
    )
