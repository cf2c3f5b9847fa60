"""Identify the model and the texts by content, so that a change at the same path is noticed."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorbit.artifacts import digest, file_digest, read_record, stamp, write_json
from tensorbit.data.images import list_images
from tensorbit.data.spread import spread
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.checkpoint import Checkpoint, model_files
from tensorbit.formats.store import parse_object
from tensorbit.recipe import SELF


@dataclass(frozen=True)
class Input:
    identity: dict[str, Any]  # the same wherever the files lie
    paths: list[str] = field(default_factory=list)  # where a user's own files lie now
    config: dict[str, Any] = field(default_factory=dict)


class Inputs:
    """Remembers digests and Hub commits in the results, so an unchanged run is quick and works offline."""

    def __init__(self, results: Path) -> None:
        self._path = results / "inputs.json"
        record = read_record(self._path)
        self._known: dict[str, Any] = record["known"] if record.get("seal") == digest(record.get("known")) else {}
        self.stamps: dict[str, list[int]] = {}

    def save(self) -> None:
        write_json(self._path, {"known": self._known, "seal": digest(self._known)})

    def _digests(self, paths: list[Path]) -> list[str]:
        self.stamps |= {str(path): stamp(path) for path in paths}
        new = [path for path in paths if self._known.get(str(path), [None])[0] != self.stamps[str(path)]]
        if sum(path.stat().st_size for path in new) > 4e9:
            say(f"Hashing {len(new)} new or changed files, once.")
        with ThreadPoolExecutor(4) as pool:
            for path, sha256 in zip(new, pool.map(file_digest, new), strict=True):
                self._known[str(path)] = [self.stamps[str(path)], sha256]
        return [self._known[str(path)][1] for path in paths]

    def model(self, name: str, revision: str) -> Input:
        folder = local_path(name)
        if folder.is_dir():
            config, names = Checkpoint(folder).json("config.json"), model_files(folder)
            files = {
                file: {"size": (folder / file).stat().st_size, "etag": sha256}
                for file, sha256 in zip(names, self._digests([folder / file for file in names]), strict=True)
            }
            return Input({"name": folder.name, "revision": None, "files": files}, [str(folder)], config)
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise TensorbitError(f"model: there is no folder {folder}. Give a model's folder, or a Hub id.")
        from tensorbit import hub

        key = f"{name}@{revision}"
        pinned = self._known[key] = hub.pin_model(name, revision, self._known.get(key, {}))
        identity = {key: pinned[key] for key in ("name", "revision", "files")}
        return Input(identity, config=parse_object(pinned["config"].encode(), f"config.json of {name}"))

    def text(self, setting: str, name: str, count: int, avoid: int = 0) -> Input:
        if name.lower() == SELF:
            return Input({"kind": SELF})
        if name.startswith("hf://"):
            return Input({"kind": "text", "name": name.rpartition("/")[2], **self._dataset(name)})
        path = local_path(name)
        if path.is_dir():
            images = spread(list_images(path), count, avoid)
            identity = {"kind": "images", "name": path.name, "etag": digest(self._digests(images))}
            return Input(identity, [str(image) for image in images])
        if not path.is_file():
            raise TensorbitError(f"{setting}: there is no file {path}. Give a text file, a folder of images or `self`.")
        return Input({"kind": "text", "name": path.name, "etag": self._digests([path])[0]}, [str(path)])

    def _dataset(self, address: str) -> dict[str, Any]:
        from tensorbit import hub

        repository, file = hub.dataset_file(address)
        try:
            self._known[address] = repository.describe(file, attempts=1 if address in self._known else 5)
        except hub.Unreachable:
            if address not in self._known:
                raise
        return {"address": address, **self._known[address]}


def local_path(name: str) -> Path:
    return Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path's raises on an unknown ~user)
