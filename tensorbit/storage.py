"""Where results are kept: a folder, or a bucket with a local copy of what is in use."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorbit.artifacts import digest, stamp
from tensorbit.errors import TensorbitError, first_line

WORK = ".work"  # unfinished jobs, laid out as the results are. Snakemake does not know of it, so never deletes it.
COPIES = Path(".snakemake/storage/results")
LINKS = Path(".snakemake/links")


class Folder:
    """Files are named by their path under `root`."""

    def __init__(self, root: Path) -> None:
        self.root, self.address = root, str(root)

    def stamp(self, name: str) -> list[Any] | None:
        """The file's size, then whatever changes with its content. None if it is missing."""
        return stamp(self.root / name) if (self.root / name).is_file() else None

    def names(self, folder: str) -> list[str]:
        """The files at or below a name."""
        top = self.root / folder
        return sorted(str(path.relative_to(self.root)) for path in (top, *top.rglob("*")) if path.is_file())

    def fetch(self, name: str) -> Path:
        """The file, at its place under `root`."""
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
    """Through Snakemake's storage plugin, which finds the endpoint and the keys as all AWS tools do."""

    def __init__(self, address: str, copies: Path = COPIES) -> None:
        self.bucket, _, prefix = address.removeprefix("s3://").partition("/")
        self.prefix = "".join(f"{word}/" for word in prefix.split("/") if word)
        if not self.bucket or set(self.bucket) & set("@:") or set(prefix) & set("{}?#") or ".." in prefix:
            raise TensorbitError("results: write s3://BUCKET/PREFIX, with no keys and none of { } ? # or `..`.")
        self.root, self.copies = copies.absolute() / self.bucket / self.prefix, copies
        self.address = f"s3://{self.bucket}/{self.prefix}".removesuffix("/")

    @cached_property
    def provider(self) -> Any:
        try:
            import boto3
            from snakemake_storage_plugin_s3 import StorageProvider, StorageProviderSettings
        except ImportError as error:
            raise TensorbitError("Results on S3 need the `s3` extra. Install tensorbit[s3].") from error
        with self._explained():
            settings = StorageProviderSettings(region=boto3.Session().region_name or "us-east-1")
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
    def _listing(self) -> dict[str, Any]:
        service = self.provider.s3c
        with self._explained():
            try:
                objects = service.Bucket(self.bucket).objects.filter(Prefix=self.prefix)
                return {item.key.removeprefix(self.prefix): item for item in objects}
            except service.meta.client.exceptions.NoSuchBucket:  # the first upload creates it
                return {}

    def connect(self) -> None:
        self.names("")

    def refresh(self) -> None:
        vars(self).pop("_listing", None)

    def stamp(self, name: str) -> list[Any] | None:
        return [item.size, item.e_tag] if (item := self._listing.get(name)) else None

    def names(self, folder: str) -> list[str]:
        return sorted(name for name in self._listing if not folder or f"{name}/".startswith(f"{folder}/"))

    def fetch(self, name: str) -> Path:
        path, item = self.root / name, self._listing.get(name)
        copy = path.stat() if path.is_file() else None
        # Times have whole seconds, so a small file is always fetched.
        if item and not (
            copy and 1 << 16 < copy.st_size == item.size and copy.st_mtime >= item.last_modified.timestamp()
        ):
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


def open_results(address: str, copies: Path = COPIES) -> Folder:
    if address.startswith("s3://"):
        return Bucket(address, copies)
    if "://" in address:
        raise TensorbitError(f"results: {address.partition(':')[0]}:// is not supported. Give a folder or s3://.")
    return Folder(local_path(address))


def without_braces(path: str) -> str:
    """Snakemake takes braces for wildcards, so it sees a path that has them through a link."""
    if not set(path) & set("{}"):
        return path
    if not (link := LINKS / digest(path)[:12]).is_symlink():
        LINKS.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return str(link)


def as_given(path: str) -> Path:
    """Undo `without_braces`."""
    return Path(path).readlink() if Path(path).parent == LINKS else Path(path)


def local_path(name: str) -> Path:
    return Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path's raises on an unknown ~user)
