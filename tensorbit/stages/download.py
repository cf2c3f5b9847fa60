"""Fetch the weights, and record what the source is."""

from pathlib import Path
from typing import Any

from tensorbit.artifacts import file_digest, write_json
from tensorbit.models.source import open_source


def download(manifest: Path, source: dict[str, Any], model: Path, licence_files: dict[str, Any] | None = None) -> None:
    """`model` is a user's own folder, or the one to fill from the Hub."""
    if source["revision"]:
        from tensorbit import hub

        hub.Repository(source["name"], source["revision"]).fetch_all(source["files"] | (licence_files or {}), model)
    files = {
        name: {
            "size": listed["size"],
            "sha256": listed["etag"] if len(listed["etag"]) == 64 else file_digest(model / name),
        }
        for name, listed in source["files"].items()
    }
    tensors = {name: {"dtype": entry.dtype, "shape": entry.shape} for name, entry in open_source(model).entries.items()}
    write_json(manifest, {"source": {**source, "files": files}, "tensors": tensors})
