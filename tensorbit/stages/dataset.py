"""Fetch one file of a data set on the Hub."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorbit import hub


def dataset(folder: Path, text: dict[str, Any]) -> None:
    repository, file = hub.dataset_file(text["address"])
    replace(repository, revision=text["revision"]).fetch(file, text, folder / text["name"])
