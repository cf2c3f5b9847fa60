"""Where results are kept: a folder, or a bucket with a local copy of what is in use."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tensorbit.artifacts import digest, stamp
from tensorbit.errors import TensorbitError, first_line

if TYPE_CHECKING:
    from snakemake_storage_plugin_s3 import StorageProvider

WORK = ".work"  # unfinished jobs, laid out as the results are. Snakemake does not know of it, so never deletes it.
COPIES = Path(".snakemake/storage/results")
LINKS = Path(".snakemake/links")
SMALL_FILE_BYTES = 1 << 16


class Stamp(list):
    """A file's size, then what changes with its content: its times and inode in a folder, or its ETag in a bucket.

    It is a list, so that it equals itself as a receipt's JSON gives it back.
    """

    @property
    def size(self) -> int:
        return int(self[0])


class S3Object(Protocol):
    """What we use of an object in boto3's listing."""

    size: int
    e_tag: str
    last_modified: datetime

    def delete(self) -> object: ...


class Folder:
    """Results on a file system. Files are named by their path under `root`.

    Another process opens the same results, be they a folder or a bucket, with `open_results(address, copies)`.
    """

    def __init__(self, root: Path, copies: Path = COPIES) -> None:
        self.root = root
        self.address = str(root)
        self.copies = copies  # where a bucket's local copies go; a folder needs none

    def stamp(self, name: str) -> Stamp | None:
        """Give the file's stamp, or None if it is missing."""
        path = self.root / name
        return Stamp(stamp(path)) if path.is_file() else None

    def names(self, folder: str) -> list[str]:
        """List the files at or below a name."""
        top = self.root / folder
        return sorted(str(path.relative_to(self.root)) for path in (top, *top.rglob("*")) if path.is_file())

    def fetch(self, name: str) -> Path:
        """Bring the file to its place under `root`, and give that path."""
        return self.root / name

    def store(self, name: str) -> None:
        """Keep a file that was written under `root`."""

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def connect(self) -> None:
        """Raise if the results cannot be reached."""

    def refresh(self) -> None:
        """Notice what other processes have stored."""


class Bucket(Folder):
    """Results on S3, through Snakemake's storage plugin, which finds the endpoint and keys as all AWS tools do."""

    def __init__(self, address: str, copies: Path = COPIES) -> None:
        self.bucket, _, prefix = address.removeprefix("s3://").partition("/")
        self.prefix = "".join(f"{word}/" for word in prefix.split("/") if word)
        if not self.bucket or set(self.bucket) & set("@:") or set(prefix) & set("{}<>?#") or ".." in prefix:
            raise TensorbitError("results: write s3://BUCKET/PREFIX, with no keys and none of { } < > ? # or `..`.")
        super().__init__(copies.absolute() / self.bucket / self.prefix, copies)
        self.address = f"s3://{self.bucket}/{self.prefix}".removesuffix("/")

    @cached_property
    def provider(self) -> "StorageProvider":
        try:
            import boto3
            from snakemake_storage_plugin_s3 import StorageProvider, StorageProviderSettings
        except ImportError as error:
            raise TensorbitError("Results on S3 need the `s3` extra. Install tensorbit[s3].") from error
        with self._explained():
            region = os.environ.get("AWS_REGION") or boto3.Session().region_name  # which boto3 alone does not read
            settings = StorageProviderSettings(region=region or "us-east-1")
            return StorageProvider(self.copies.absolute(), logging.getLogger(__name__), settings=settings)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise TensorbitError(
                f"Cannot use {self.address}: {first_line(error).rstrip('.')}. Check AWS_ACCESS_KEY_ID, "
                "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, then run the same command: finished work is kept."
            ) from None

    @cached_property
    def _listing(self) -> dict[str, S3Object]:
        service = self.provider.s3c
        with self._explained():
            try:
                objects = service.Bucket(self.bucket).objects.filter(Prefix=self.prefix)
                return {item.key.removeprefix(self.prefix): item for item in objects}
            except service.meta.client.exceptions.NoSuchBucket:  # the first upload creates it
                return {}

    def connect(self) -> None:
        """Snakemake's plugin asks whether the bucket exists. If that is denied, it tries to create it."""
        self.names("")
        client = self.provider.s3c.meta.client
        with self._explained():
            try:
                client.head_bucket(Bucket=self.bucket)
            except client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == HTTPStatus.FORBIDDEN:
                    raise TensorbitError(
                        f"These keys may list {self.address}, but HeadBucket is denied, which Snakemake needs. "
                        f"Allow s3:ListBucket on arn:aws:s3:::{self.bucket} with no condition on the prefix. "
                        "Reading and writing can stay limited to it."
                    ) from None

    def refresh(self) -> None:
        vars(self).pop("_listing", None)  # empties the cached property

    def stamp(self, name: str) -> Stamp | None:
        item = self._listing.get(name)
        return Stamp([item.size, item.e_tag]) if item else None

    def names(self, folder: str) -> list[str]:
        return sorted(name for name in self._listing if not folder or f"{name}/".startswith(f"{folder}/"))

    def fetch(self, name: str) -> Path:
        path = self.root / name
        item = self._listing.get(name)
        if item and not _is_current_copy(path, item):
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._explained():
                self.provider.object(f"{self.address}/{name}").retrieve_object()
        return path

    def store(self, name: str) -> None:
        with self._explained():
            self.provider.object(f"{self.address}/{name}").store_object()

    def remove(self, name: str) -> None:
        super().remove(name)
        if item := self._listing.pop(name, None):
            with self._explained():
                item.delete()


def _is_current_copy(path: Path, item: S3Object) -> bool:
    # A bucket's times have whole seconds, within which a small file can change. So such a file is always fetched.
    if item.size <= SMALL_FILE_BYTES or not path.is_file():
        return False
    status = path.stat()
    return status.st_size == item.size and status.st_mtime >= item.last_modified.timestamp()


def open_results(address: str, copies: Path = COPIES) -> Folder:
    """Open a folder, or s3://BUCKET/PREFIX with its local copies under `copies`."""
    if address.startswith("s3://"):
        return Bucket(address, copies)
    if "://" in address:
        raise TensorbitError(f"results: {address.partition(':')[0]}:// is not supported. Give a folder or s3://.")
    return Folder(local_path(address), copies)


def for_rules(path: str) -> str:
    """Snakemake takes {x} for a wildcard and <x> for a variable, so it sees such a path through a link."""
    if not set(path) & set("{}<>"):
        return path
    link = LINKS / digest(path)[:12]
    if not link.is_symlink():
        LINKS.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return str(link)


def local_path(name: str) -> Path:
    """Make a path that a user typed absolute, with `~` and links resolved."""
    return Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path's raises on an unknown ~user)
