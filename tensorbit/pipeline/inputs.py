"""Identify the model and the texts by content, so that a change at the same path is noticed."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorbit.artifacts import digest, file_digest, read_json_or_empty, read_sealed, stamp, write_sealed
from tensorbit.data.folders import TEXT_SUFFIXES, list_folder
from tensorbit.data.readers import suffix_of
from tensorbit.data.spread import spread
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.adapter import has_own_vocabulary, require_mergeable
from tensorbit.formats.checkpoint import ADAPTER_CONFIG, Checkpoint, model_files
from tensorbit.formats.opening import is_gguf
from tensorbit.formats.store import parse_object
from tensorbit.models.tasks import task_of
from tensorbit.models.vocabulary import has_template
from tensorbit.provenance import ADAPTER_FOLDER, ListedFile, ModelIdentity, TextIdentity
from tensorbit.recipe import SELF, Recipe
from tensorbit.records import Record
from tensorbit.storage import WORK, local_path

if TYPE_CHECKING:
    from tensorbit.hub import PinnedModel

TOKENIZER_CONFIG = "tokenizer_config.json"
PACKED_METHODS = ("bitsandbytes", "gptq", "awq")


class SourceFolder(Record):
    """A whole model, or an adapter: the user's own, or on the Hub."""

    identity: ModelIdentity
    licence_files: dict[str, ListedFile] = {}  # on the Hub: its card, licence and processor files
    path: str | None = None  # of the user's own
    place: str = ""  # of its files among the source's


class SourceModel(Record):
    identity: ModelIdentity
    config: dict[str, Any]
    chat: bool  # whether it has a chat template
    folders: list[SourceFolder]  # the model's, and then any adapter's
    user_files: dict[str, str] = {}  # in the user's own: the sha256 of each, by its path

    @property
    def downloads(self) -> list[SourceFolder]:
        return [folder for folder in self.folders if folder.path is None]

    @property
    def task(self) -> str:
        return task_of(self.config, self.identity.files)

    @property
    def is_state_space(self) -> bool:
        """The first release ran such a model's blocks wrongly, so nothing that it computed from one is kept."""
        return any(re.search("mamba|ssm|time_step", key) for key in self.config)


class Inputs:
    """Remembers digests and Hub commits in the results, so an unchanged run is quick and works offline."""

    def __init__(self, results: Path) -> None:
        self._results = results
        self._path = results / WORK / "inputs.json"
        saved = read_sealed(self._path) or read_json_or_empty(results / "inputs.json")  # where results folder 1 has it
        # A file's stamp and sha256 by its path, a pinned model by NAME@REVISION, and all else by its address.
        self._known = saved.get("known", {})
        self._pinned_now: set[str] = set()  # the addresses that this run has looked up
        self.stamps: dict[str, list[int]] = {}  # of the user's files, when they were hashed

    def save(self) -> None:
        write_sealed(self._path, {"known": self._known})

    def hashes(self, paths: list[Path]) -> dict[str, str]:
        changed = []
        for path in paths:
            self.stamps[str(path)] = list(stamp(path))
            known_stamp, _ = self._known.get(str(path), (None, None))
            if known_stamp != self.stamps[str(path)]:
                changed.append(path)
        if sum(path.stat().st_size for path in changed) > 4e9:
            say(f"Hashing {len(changed)} new or changed files, once.")
        with ThreadPoolExecutor(4) as pool:
            for path, sha256 in zip(changed, pool.map(file_digest, changed), strict=True):
                self._known[str(path)] = [self.stamps[str(path)], sha256]
        return {str(path): self._known[str(path)][1] for path in paths}

    def model(self, name: str, revision: str, base_name: str | None = None) -> SourceModel:
        """`base_name` is the base of an adapter, in place of the one that it names."""
        found = self._one_folder(name, revision)
        if ADAPTER_CONFIG in found.identity.files:
            return self._with_base(found, base_name)
        if base_name:
            raise TensorbitError(f"base_model is for an adapter, and {name} is a whole model. Leave it out.")
        return found

    def _with_base(self, adapter: SourceModel, base_name: str | None) -> SourceModel:
        """The adapter's `config` is its own adapter_config.json."""
        name = adapter.identity.name
        require_mergeable(adapter.config, name)
        named = base_name or adapter.config.get("base_model_name_or_path")
        if not isinstance(named, str) or not named:
            raise TensorbitError(f"The adapter {name} does not name its base model. Give that as `base_model`.")
        try:
            base = self._one_folder(named, (not base_name and adapter.config.get("revision")) or Recipe.revision)
        except TensorbitError as error:
            raise TensorbitError(f"The base of {name} cannot be used, so name it as `base_model`. {error}") from error
        if ADAPTER_CONFIG in base.identity.files:
            raise TensorbitError(f"The base of {name} is an adapter too. Merge that with peft first.")
        quantized = base.config.get("quantization_config")
        if not base_name and isinstance(quantized, dict) and quantized.get("quant_method") in PACKED_METHODS:
            raise TensorbitError(f"{name} names a quantized base, {named}. Give its 16-bit source as `base_model`.")
        own_files = {f"{ADAPTER_FOLDER}/{file}": listed for file, listed in adapter.identity.files.items()}
        described = "@".join(filter(None, (base.identity.name, base.identity.revision)))
        return SourceModel(
            identity=adapter.identity.replace(files=base.identity.files | own_files, base=described),
            config=base.config,
            chat=adapter.chat or (base.chat and not has_own_vocabulary(adapter.identity.files)),
            folders=[*base.folders, adapter.folders[0].replace(place=ADAPTER_FOLDER)],
            user_files=base.user_files | adapter.user_files,
        )

    def _one_folder(self, name: str, revision: str) -> SourceModel:
        folder = local_path(name)
        if folder.is_dir():
            return self._local_model(folder)
        if name.lower().endswith(".gguf") or is_gguf(folder):
            raise TensorbitError(
                f"model: {name} is a GGUF file. Give the Hub id or the folder of the model that it was made from. "
                "To have this file judged beside the result, name it in `compare_with`."
            )
        if folder.is_file():
            raise TensorbitError(f"model: {folder} is a file. Give the model's folder, or a Hub id.")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise TensorbitError(f"model: there is no folder {folder}. Give a model's folder, or a Hub id.")
        return self._hub_model(name, revision)

    def _local_model(self, folder: Path) -> SourceModel:
        store = Checkpoint(folder)
        paths = {name: folder / name for name in model_files(folder)}
        hashes = self.hashes(list(paths.values()))
        files = {name: ListedFile(size=path.stat().st_size, etag=hashes[str(path)]) for name, path in paths.items()}
        identity = ModelIdentity(name=folder.name, revision=None, files=files)
        return SourceModel(
            identity=identity,
            config=store.json(ADAPTER_CONFIG) or store.json("config.json"),
            chat=has_template(store.files, store.json(TOKENIZER_CONFIG)),
            folders=[SourceFolder(identity=identity, path=str(folder))],
            user_files=hashes,
        )

    def _hub_model(self, name: str, revision: str) -> SourceModel:
        from tensorbit import hub

        key = f"{name}@{revision}"
        earlier = hub.PinnedModel.model_validate(self._known[key]) if key in self._known else None
        pinned = hub.pin_model(name, revision, earlier)
        if pinned.chat is None:
            pinned = pinned.replace(
                chat=has_template(pinned.files | pinned.licence_files, self._tokenizer_config(pinned))
            )
        self._known[key] = pinned.as_json()
        identity = ModelIdentity(name=pinned.name, revision=pinned.revision, files=pinned.files)
        return SourceModel(
            identity=identity,
            config=parse_object(pinned.config.encode(), f"config.json of {name}"),
            chat=bool(pinned.chat),
            folders=[SourceFolder(identity=identity, licence_files=pinned.licence_files)],
        )

    def _tokenizer_config(self, pinned: "PinnedModel") -> dict[str, Any]:
        """From an earlier download if there is one, so that its results open offline."""
        from tensorbit import hub

        listed = pinned.files.get(TOKENIZER_CONFIG)
        if listed is None:
            return {}
        label = f"{TOKENIZER_CONFIG} of {pinned.name}"
        for copy in self._results.glob(f"*/files/{TOKENIZER_CONFIG}"):
            if hub.is_whole(copy, listed):
                return parse_object(copy.read_bytes(), label)
        return parse_object(pinned.repository.read_small(TOKENIZER_CONFIG, listed), label)

    def text(self, setting: str, name: str, count: int, avoid: int = 0) -> tuple[TextIdentity, dict[str, str]]:
        """The text that a setting names, and the sha256 of each of the user's files that it is read from."""
        if name.lower() == SELF:
            return TextIdentity(kind=SELF), {}
        if name.startswith("hf://") or _is_dataset_id(name):
            return self._dataset(name), {}
        path = local_path(name)
        if path.is_dir():
            kind, files = list_folder(path)
            hashes = self.hashes(spread(files, count, avoid) if kind == "images" else files)
            return TextIdentity(kind=kind, name=path.name, etag=digest(list(hashes.values()))), hashes
        if not path.is_file():
            raise TensorbitError(
                f"{setting}: there is no file {path}. Give a file, a folder, a data set's id or `self`."
            )
        hashes = self.hashes([path])
        return TextIdentity(kind="text", name=path.name, etag=hashes[str(path)]), hashes

    def _dataset(self, address: str) -> TextIdentity:
        from tensorbit.hub import datasets

        pinned = self.remembered(address, partial(datasets.pin, address, _holds_text))
        return TextIdentity(kind="text", name=address.rpartition("/")[2], address=address, **pinned)

    def remembered(self, address: str, pin: Callable[[int], Record]) -> dict[str, Any]:
        """What `pin` finds on the Hub in so many attempts, once in a run. Without the Hub, what it found before."""
        from tensorbit import hub

        if address not in self._pinned_now:
            is_known = address in self._known
            try:
                self._known[address] = pin(1 if is_known else 5).as_json()
            except hub.Unreachable:
                if not is_known:
                    raise
            self._pinned_now.add(address)
        return self._known[address]


def _holds_text(name: str) -> bool:
    return suffix_of(name) in TEXT_SUFFIXES and not re.search(r"(?i)(^|/)(\.|readme|licen[sc]e|dataset_info)", name)


def _is_dataset_id(name: str) -> bool:
    """OWNER/NAME, unless it looks like a misspelt path."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.@:-]+", name) or suffix_of(name) in TEXT_SUFFIXES:
        return False
    return not local_path(name).parent.is_dir()


def dataset_files(text: TextIdentity) -> list[str]:
    """The names under which a data set's files are kept."""
    if not text.files:
        return [str(text.name)]
    return [f"{index}-{name.rpartition('/')[2]}" for index, name in enumerate(sorted(text.files))]
