"""Fetch the weights, and record what the source is."""

from pathlib import Path

from tensorbit.artifacts import file_digest, write_json
from tensorbit.pipeline.task import Task


def run(task: Task) -> list[Path]:
    source, fetched = task.settings["source"], []
    if not task.job.place["model"]:
        from tensorbit import hub

        for name, listed in source["files"].items():
            hub.Repository(source["name"], source["revision"]).fetch(name, listed, task.model_folder / name)
            fetched.append(task.model_folder / name)
    files = {
        name: {
            "size": listed["size"],
            "sha256": listed["etag"] if len(listed["etag"]) == 64 else file_digest(task.model_folder / name),
        }
        for name, listed in source["files"].items()
    }
    tensors = {name: {"dtype": entry.dtype, "shape": entry.shape} for name, entry in task.source().entries.items()}
    write_json(task.out / "source.json", {"source": {**source, "files": files}, "tensors": tensors})
    return [task.out / "source.json", *fetched]
