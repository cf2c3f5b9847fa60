"""Which files of a repository are needed, and at which commit."""

import json
from typing import Any

import huggingface_hub

from tensorbit.errors import TensorbitError, say
from tensorbit.formats.checkpoint import INDEX, SIDE_FILES, papers, weight_files
from tensorbit.formats.store import parse_object
from tensorbit.hub.repository import TIMEOUT, Repository, Unreachable


def pin_model(name: str, revision: str, known: dict[str, Any]) -> dict[str, Any]:
    """The commit that a revision names now, with the size and checksum of each file that is needed."""
    if known and known["revision"] == revision:
        return known
    try:
        info = Repository(name, revision).patiently(
            lambda: huggingface_hub.HfApi().model_info(name, revision=revision, timeout=5 if known else TIMEOUT),
            attempts=1 if known else 5,
        )
    except TensorbitError as error:
        if not known:
            raise
        cause = "cannot be reached" if isinstance(error, Unreachable) else "refuses the request"
        say(f"The Hub {cause}; using {name} at {known['revision'][:12]}, as before.")
        return known
    if known and known["revision"] == info.sha:
        return known
    repository, present = Repository(name, str(info.sha)), {file.rfilename for file in info.siblings or []}
    weights = weight_files(name, present, lambda file: repository.read_small(file, repository.describe(file)))
    files = {file: repository.describe(file) for file in (*SIDE_FILES, INDEX, *weights) if file in present}
    kept = {file: repository.describe(file) for file in papers(present)}
    config = parse_object(repository.read_small("config.json", files["config.json"]), f"config.json of {name}")
    return {"name": name, "revision": info.sha, "files": files, "papers": kept, "config": json.dumps(config)}
