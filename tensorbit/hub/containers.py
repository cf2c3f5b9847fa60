"""Compressed models on the Hub, each at hf://OWNER/NAME/FILE. The file may be left out if it is model.tbm."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, HfApi, errors, hf_hub_download

from tensorbit.errors import TensorbitError, warn
from tensorbit.formats.checkpoint import CARD
from tensorbit.formats.gguf.header import part_names
from tensorbit.hub.repository import Repository, stated_reason
from tensorbit.progress import printable

SCHEME = "hf://"
FILE = "model.tbm"
FILE_ADDRESS = re.compile(r"(?P<repository>hf://[^/]+/[^/@]+(?:@(?:refs/\w+/)?[^/]+)?)/(?P<file>.+\.(?i:gguf|tbm))")


class Address(NamedTuple):
    repository: Repository
    file: str


def repository(address: str) -> Repository:
    if not (match := re.fullmatch(r"(?:hf://)?([\w.-]+/[\w.-]+)(?:@(.+?))?/?", address, re.ASCII)):
        raise TensorbitError(
            f"{address} names no repository. Write hf://OWNER/NAME or hf://OWNER/NAME@REVISION, "
            "and after it any /FILE that ends in .gguf or .tbm."
        )
    return Repository(match[1], match[2] or "main")


def parse_address(address: str) -> Address:
    found = FILE_ADDRESS.fullmatch(address)
    if found and ".." not in found["file"].split("/"):
        return Address(repository(found["repository"]), found["file"])
    return Address(repository(address), FILE)


def pull(address: str) -> Path:
    """Fetch a file into the user's Hugging Face cache, with its other parts if it is split."""
    place, file = parse_address(address)
    first, *_ = [_pull_file(place, part) for part in part_names(file)]
    return first


def _pull_file(place: Repository, file: str) -> Path:
    def download() -> str:
        try:
            return str(hf_hub_download(place.name, file, revision=place.revision))
        except errors.RemoteEntryNotFoundError:
            advice = f"Name a file, as in hf://{place.name}/FILE.gguf, or upload one with `tensorbit push`."
            raise TensorbitError(f"{place.name} holds no {file}. {advice}") from None
        except errors.LocalEntryNotFoundError as error:
            raise error.__cause__ or errors.OfflineModeIsEnabled() from None

    return Path(place.with_retries(download, attempts=3))


def push(
    address: str, files: Mapping[str, Path | bytes], public: bool, force: bool, is_our_card: Callable[[bytes], bool]
) -> bool:
    """One commit. Returns whether the repository is public."""
    place = repository(address)
    api = HfApi()

    def upload() -> bool:
        try:
            api.create_repo(place.name, private=not public, exist_ok=True)
            info = api.model_info(place.name, revision=place.revision)
            present = [sibling.rfilename for sibling in info.siblings or ()]
            is_ours = FILE in present or (CARD in present and is_our_card(place.read(CARD)))
            _require_suitable(place.name, info.private, present, public, force or is_ours)
            operations = [CommitOperationAdd(name, data) for name, data in files.items()]
            api.create_commit(place.name, operations, commit_message="Upload with Tensorbit", revision=place.revision)
            if stale := [name for name in present if name.endswith((".gguf", ".tbm")) and name not in files]:
                warn(printable(f"{place.name} also holds {', '.join(stale)}, which the new card does not describe."))
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise TensorbitError(
                    f"The Hub refuses to write to {place.name}. Set HF_TOKEN to a token that may.{stated_reason(error)}"
                ) from None
            if error.response.status_code in (400, 413, 422):
                raise TensorbitError(f"The Hub refuses the upload to {place.name}.{stated_reason(error)}") from None
            raise
        except (ValueError, RuntimeError) as error:
            raise TensorbitError(f"The upload to {place.name} failed.{stated_reason(error)}") from None
        return public and not info.private

    return place.with_retries(upload, attempts=3)


def _require_suitable(name: str, private: bool | None, present: list[str], public: bool, force: bool) -> None:
    if private is False and not public:
        raise TensorbitError(f"{name} exists and is public. Give --public, or choose another name.")
    if set(present) - {".gitattributes"} and not force:
        raise TensorbitError(f"{name} holds other files, whose card this would replace. Give --force, or another name.")
