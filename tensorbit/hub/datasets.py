"""The files of a data set on the Hub: one by its path, or those of a subset's split."""

import re
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any, NamedTuple

from huggingface_hub import HfApi

from tensorbit.artifacts import digest
from tensorbit.errors import TensorbitError, say, suggest
from tensorbit.hub.repository import TIMEOUT, Repository

ADDRESS = r"(?:hf://datasets/)?([\w.-]+/[\w.-]+)(?:@([^/:]+))?(?:/(.+)|:([^:]*)(?::([^:]+))?)?"
MOST_FILES, MOST_BYTES = 16, 1 << 30  # of a split. The first file is taken whatever its size.
SPLITS = {"train": "train(ing)?", "validation": "validation|valid|val|dev", "test": "test(ing)?|eval"}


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


def pin(address: str, readable: Callable[[str], bool], attempts: int) -> dict[str, Any]:
    """The commit, a checksum, and for a split its files."""
    repository, file, subset, split = parse(address)
    if file:
        return repository.describe(file, attempts)
    info = repository.patiently(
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
    pinned, files = Repository(repository.name, str(info.sha), "dataset"), dict[str, Any]()
    for name in names[:MOST_FILES]:
        listed = pinned.describe(name)
        if files and sum(x["size"] for x in (listed, *files.values())) > MOST_BYTES:
            break
        files[name] = {key: listed[key] for key in ("size", "etag")}
    if len(files) < len(names):
        say(f"Using the first {len(files)} of the {len(names)} files of {address}.")
    return {"revision": info.sha, "etag": digest(files), "files": files}


def _stated(configs: Any, present: list[str]) -> dict[str, dict[str, list[str]]]:
    """Files by subset and split, as the card gives them."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    found: dict[str, dict[str, list[str]]] = {}
    for config in configs or ():
        splits, folder = found.setdefault(config["config_name"], {}), f"{config.get('data_dir', '')}/".lstrip("/")
        for item in listed(config.get("data_files", "*")):
            split, globs = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
            matched = [
                x for x in present if any(fnmatch(x, folder + glob.replace("**/", "*")) for glob in listed(globs))
            ]
            splits.setdefault(split, []).extend(matched)
        if config.get("default"):
            found["default"] = splits
    return found


def _guessed(present: list[str]) -> dict[str, dict[str, list[str]]]:
    """Without a card, the Hub tells splits by the words in the files' paths."""
    found = {
        key: [x for x in present if re.search(rf"(^|[\W\d_])({words})[\W\d_]", x)] for key, words in SPLITS.items()
    }
    return {"default": {key: names for key, names in found.items() if names} or {"train": present}} if present else {}
