"""The files of a data set on the Hub: one by its path, or those of a subset's split."""

import re
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any, NamedTuple

from huggingface_hub import HfApi

from tensorbit.artifacts import digest
from tensorbit.errors import TensorbitError, say, suggest
from tensorbit.hub.repository import TIMEOUT, Repository
from tensorbit.provenance import ListedFile
from tensorbit.records import Record

ADDRESS = r"(?:hf://datasets/)?([\w.-]+/[\w.-]+)(?:@([^/:]+))?(?:/(.+)|:([^:]*)(?::([^:]+))?)?"
# Of a split. The first file is taken whatever its size.
MOST_FILES = 16
MOST_BYTES = 1 << 30
SPLITS = {"train": "train(ing)?", "validation": "validation|valid|val|dev", "test": "test(ing)?|eval"}
Subsets = dict[str, dict[str, list[str]]]  # files, by subset and split


class PinnedSplit(Record):
    revision: str | None
    etag: str  # of all its files
    files: dict[str, ListedFile]


class Address(NamedTuple):
    repository: Repository
    file: str | None
    subset: str | None
    split: str


def parse(address: str) -> Address:
    if not (match := re.fullmatch(ADDRESS, address)):
        raise TensorbitError(
            f"{address} names no data set. Write OWNER/NAME:SUBSET:SPLIT, or hf://datasets/OWNER/NAME/PATH."
        )
    return Address(Repository(match[1], match[2] or "main", "dataset"), match[3], match[4], match[5] or "train")


def pin(address: str, readable: Callable[[str], bool], attempts: int) -> ListedFile | PinnedSplit:
    """The file or the split that an address names now. `readable` tells by its name whether a file holds text."""
    repository, file, subset, split = parse(address)
    if file:
        return repository.describe(file, attempts)
    info = repository.with_retries(
        lambda: HfApi().dataset_info(repository.name, revision=repository.revision, timeout=TIMEOUT), attempts
    )
    present = sorted(sibling.rfilename for sibling in info.siblings or () if readable(sibling.rfilename))
    subsets = _stated(info.card_data and info.card_data.get("configs"), present) or _guessed(present)
    if not subsets:
        raise TensorbitError(
            f"{repository.name} holds no text in a format that can be read. Its scripts are never run."
        )
    subset = subset or ("default" if len(subsets) > 1 else next(iter(subsets)))
    if subset not in subsets:
        raise TensorbitError(
            f"Name a subset of {repository.name}, as {repository.name}:SUBSET. {suggest(subset, subsets)}"
        )
    if not (names := subsets[subset].get(split)):
        raise TensorbitError(f"{repository.name}:{subset} has no split {split!r}. {suggest(split, subsets[subset])}")
    pinned = Repository(repository.name, str(info.sha), "dataset")
    files: dict[str, ListedFile] = {}
    total = 0
    for name in names[:MOST_FILES]:
        listed = pinned.describe(name)
        total += listed.size
        if files and total > MOST_BYTES:
            break
        files[name] = ListedFile(size=listed.size, etag=listed.etag)
    if len(files) < len(names):
        say(f"Using the first {len(files)} of the {len(names)} files of {address}.")
    etag = digest({name: listed.as_json() for name, listed in files.items()})
    return PinnedSplit(revision=info.sha, etag=etag, files=files)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _stated(configs: Any, present: list[str]) -> Subsets:
    """As the `configs` of the data set's card give them."""
    subsets: Subsets = {}
    for config in configs or ():
        splits = subsets.setdefault(config["config_name"], {})
        folder = f"{config.get('data_dir', '')}/".lstrip("/")
        for item in _as_list(config.get("data_files", "*")):
            if not isinstance(item, dict):
                item = {"split": "train", "path": item}
            globs = [folder + glob.replace("**/", "*") for glob in _as_list(item["path"])]
            matched = [name for name in present if any(fnmatch(name, glob) for glob in globs)]
            splits.setdefault(item["split"], []).extend(matched)
        if config.get("default"):
            subsets["default"] = splits
    return subsets


def _guessed(present: list[str]) -> Subsets:
    """Without a card, the Hub tells splits by the words in the files' paths."""
    if not present:
        return {}
    splits = {}
    for split, words in SPLITS.items():
        if names := [name for name in present if re.search(rf"(^|[\W\d_])({words})[\W\d_]", name)]:
            splits[split] = names
    return {"default": splits or {"train": present}}
