"""Fetch the files of a data set on the Hub."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorbit.hub import datasets
from tensorbit.pipeline.inputs import dataset_files


def dataset(folder: Path, text: dict[str, Any]) -> None:
    address = datasets.parse(text["address"])
    repository, files = (
        replace(address.repository, revision=text["revision"]),
        text.get("files") or {address.file: text},
    )
    for name, (file, listed) in zip(dataset_files(text), sorted(files.items()), strict=True):
        repository.fetch(file, listed, folder / name)
