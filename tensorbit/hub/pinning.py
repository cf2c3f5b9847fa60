"""Which files of a repository are needed, and at which commit."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from tensorbit.errors import TensorbitError, say
from tensorbit.formats.checkpoint import INDEX, SIDE_FILES, licence_files, weight_files
from tensorbit.formats.store import parse_object
from tensorbit.hub.repository import TIMEOUT, Repository, Unreachable, describe_copy


def pin_model(name: str, revision: str, known: dict[str, Any]) -> dict[str, Any]:
    """The commit that a revision names now, with the size and checksum of each file that is needed."""
    if known and known["revision"] == revision:
        return known
    cached = Repository(name, revision).cached("config.json")
    try:
        info = Repository(name, revision).patiently(
            lambda: huggingface_hub.HfApi().model_info(name, revision=revision, timeout=5 if known else TIMEOUT),
            attempts=1 if known or cached else 5,
        )
    except TensorbitError as error:
        if not (pinned := known or (cached and _from_cache(name, cached.parent))):
            raise
        cause = "cannot be reached" if isinstance(error, Unreachable) else "refuses the request"
        say(f"The Hub {cause}; using {name} at {pinned['revision'][:12]}, {'as before' if known else 'as cached'}.")
        return pinned
    if known and known["revision"] == info.sha:
        return known
    repository = Repository(name, str(info.sha))
    return _pinned(repository, {file.rfilename for file in info.siblings or []}, repository.describe)


def _from_cache(name: str, snapshot: Path) -> dict[str, Any]:
    """Empty unless it holds all the weights."""
    present = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    with suppress(TensorbitError):
        commit = {"revision": snapshot.name}
        return _pinned(Repository(name, snapshot.name), present, lambda file: describe_copy(snapshot / file) | commit)
    return {}


def _pinned(repository: Repository, present: set[str], describe: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    name = repository.name
    weights = weight_files(name, present, lambda file: repository.read_small(file, describe(file)))
    files = {file: describe(file) for file in (*SIDE_FILES, INDEX, *weights) if file in present}
    config = parse_object(repository.read_small("config.json", files["config.json"]), f"config.json of {name}")
    found = {"name": name, "revision": repository.revision, "files": files, "config": json.dumps(config)}
    return found | {"papers": {file: describe(file) for file in licence_files(present)}}
