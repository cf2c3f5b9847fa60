"""Identify the model and the texts by content, so that a change at the same path is noticed."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorbit.artifacts import digest, file_digest, read_record, read_sealed, stamp, write_sealed
from tensorbit.data.folders import TEXT_SUFFIXES, list_folder
from tensorbit.data.records import suffix_of
from tensorbit.data.spread import spread
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.checkpoint import Checkpoint, model_files
from tensorbit.formats.store import parse_object
from tensorbit.models.tasks import task_of
from tensorbit.models.vocabulary import has_template
from tensorbit.recipe import SELF
from tensorbit.storage import WORK, local_path

SETTINGS = "tokenizer_config.json"


@dataclass(frozen=True)
class Input:
    identity: dict[str, Any]  # the same wherever the files lie
    files: dict[str, str] = field(default_factory=dict)  # a user's own files, where they lie now, with their sha256
    config: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None  # of a user's own model
    chat: bool = False  # whether a model has a chat template
    licence_files: dict[str, Any] = field(default_factory=dict)  # a Hub model's card, licence and processor files

    @property
    def task(self) -> str:
        return task_of(self.config, self.identity["files"])


class Inputs:
    """Remembers digests and Hub commits in the results, so an unchanged run is quick and works offline."""

    def __init__(self, results: Path) -> None:
        self._results, self._path = results, results / WORK / "inputs.json"
        record = read_sealed(self._path) or read_record(results / "inputs.json")  # where results folder 1 has it
        self._known: dict[str, Any] = record.get("known", {})
        self.stamps: dict[str, list[int]] = {}
        self._pinned: set[str] = set()  # the data sets that this run has looked up

    def save(self) -> None:
        write_sealed(self._path, {"known": self._known})

    def _digests(self, paths: list[Path]) -> dict[str, str]:
        self.stamps |= {str(path): stamp(path) for path in paths}
        new = [path for path in paths if self._known.get(str(path), [None])[0] != self.stamps[str(path)]]
        if sum(path.stat().st_size for path in new) > 4e9:
            say(f"Hashing {len(new)} new or changed files, once.")
        with ThreadPoolExecutor(4) as pool:
            for path, sha256 in zip(new, pool.map(file_digest, new), strict=True):
                self._known[str(path)] = [self.stamps[str(path)], sha256]
        return {str(path): self._known[str(path)][1] for path in paths}

    def model(self, name: str, revision: str) -> Input:
        folder = local_path(name)
        if folder.is_dir():
            store, names = Checkpoint(folder), model_files(folder)
            config, chat = store.json("config.json"), has_template(names, store.json(SETTINGS))
            own = self._digests([folder / file for file in names])
            files = {file: {"size": (folder / file).stat().st_size, "etag": own[str(folder / file)]} for file in names}
            return Input({"name": folder.name, "revision": None, "files": files}, own, config, str(folder), chat)
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise TensorbitError(f"model: there is no folder {folder}. Give a model's folder, or a Hub id.")
        from tensorbit import hub

        key = f"{name}@{revision}"
        pinned = self._known[key] = hub.pin_model(name, revision, self._known.get(key, {}))
        identity = {key: pinned[key] for key in ("name", "revision", "files")}
        if "chat" not in pinned:
            pinned["chat"] = has_template(pinned["files"], self._tokenizer_settings(pinned))
        config = parse_object(pinned["config"].encode(), f"config.json of {name}")
        return Input(identity, config=config, chat=pinned["chat"], licence_files=pinned.get("papers", {}))

    def _tokenizer_settings(self, pinned: dict[str, Any]) -> dict[str, Any]:
        """From an earlier download if there is one, so that its results open offline."""
        from tensorbit import hub

        if not (listed := pinned["files"].get(SETTINGS)):
            return {}
        copy = next((path for path in self._results.glob(f"*/files/{SETTINGS}") if hub.is_whole(path, listed)), None)
        repository = hub.Repository(pinned["name"], pinned["revision"])
        data = copy.read_bytes() if copy else repository.read_small(SETTINGS, listed)
        return parse_object(data, f"{SETTINGS} of {pinned['name']}")

    def text(self, setting: str, name: str, count: int, avoid: int = 0) -> Input:
        if name.lower() == SELF:
            return Input({"kind": SELF})
        path = local_path(name)
        if name.startswith("hf://") or _is_dataset_id(name):
            return Input({"kind": "text", "name": name.rpartition("/")[2], **self._dataset(name)})
        if path.is_dir():
            kind, files = list_folder(path)
            own = self._digests(spread(files, count, avoid) if kind == "images" else files)
            return Input({"kind": kind, "name": path.name, "etag": digest(list(own.values()))}, own)
        if not path.is_file():
            raise TensorbitError(
                f"{setting}: there is no file {path}. Give a file, a folder, a data set's id or `self`."
            )
        own = self._digests([path])
        return Input({"kind": "text", "name": path.name, "etag": own[str(path)]}, own)

    def _dataset(self, address: str) -> dict[str, Any]:
        from tensorbit import hub
        from tensorbit.hub import datasets

        if address not in self._pinned:
            try:
                self._known[address] = datasets.pin(address, _holds_text, 1 if address in self._known else 5)
            except hub.Unreachable:
                if address not in self._known:
                    raise
            self._pinned.add(address)
        return {"address": address, **self._known[address]}


def _holds_text(name: str) -> bool:
    return suffix_of(name) in TEXT_SUFFIXES and not re.search(r"(?i)(^|/)(\.|readme|licen[sc]e|dataset_info)", name)


def _is_dataset_id(name: str) -> bool:
    """OWNER/NAME, unless it looks like a misspelt path."""
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.@:-]+", name) and suffix_of(name) not in TEXT_SUFFIXES
    return bool(shaped) and not local_path(name).parent.is_dir()


def dataset_files(text: dict[str, Any]) -> list[str]:
    """The names under which a data set's files are kept."""
    listed = sorted(text.get("files", ()))
    return [f"{index}-{name.rpartition('/')[2]}" for index, name in enumerate(listed)] or [text["name"]]
