"""A job, and the receipt that proves its files."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorbit.artifacts import digest, file_digest, read_record, stamp, write_json


@dataclass(frozen=True)
class Job:
    """One run of a stage. Its folder's name holds a digest of `settings` and of the jobs that it needs."""

    stage: str
    folder: str  # under the results
    settings: dict[str, Any]  # all that shapes its files
    needs: dict[str, str] = field(default_factory=dict)  # the folders that it reads, by role
    after: tuple[str, ...] = ()  # cheap checks that go first, and whose files it does not read
    place: dict[str, Any] = field(default_factory=dict)  # paths and devices, which may change freely


def _path(results: Path, folder: str) -> Path:
    return results / folder / "receipt.json"


def read_receipt(results: Path, folder: str) -> dict[str, Any]:
    """Empty unless the receipt is whole."""
    record = read_record(_path(results, folder))
    return record if record.pop("seal", None) == digest(record) else {}


def save_receipt(results: Path, folder: str, receipt: dict[str, Any]) -> None:
    write_json(_path(results, folder), {**receipt, "seal": digest(receipt)})


def drop_receipt(results: Path, folder: str) -> None:
    _path(results, folder).unlink(missing_ok=True)


def input_digests(results: Path, job: Job) -> dict[str, str | None]:
    return {role: read_receipt(results, folder).get("digest") for role, folder in job.needs.items()}


def issue_receipt(results: Path, job: Job, files: Iterable[Path], **measured: float) -> None:
    paths = {str(path.relative_to(results)): path for path in files}
    with ThreadPoolExecutor(4) as pool:
        hashes = dict(zip(paths, pool.map(file_digest, paths.values()), strict=True))
    stamps = {name: stamp(path) for name, path in paths.items()}
    proof = {"files": hashes, "stamps": stamps, "digest": digest(hashes), "inputs": input_digests(results, job)}
    save_receipt(results, job.folder, {"stage": job.stage, **proof, **measured})


def files_intact(results: Path, folder: str, receipt: dict[str, Any]) -> bool:
    """A file is hashed again only if it has been touched, moved or copied since the last time."""
    stamps = {}
    for name, expected in receipt["files"].items():
        if not (results / name).is_file():
            return False
        stamps[name] = stamp(results / name)
        if stamps[name] != receipt["stamps"][name] and file_digest(results / name) != expected:
            return False
    if stamps != receipt["stamps"]:
        save_receipt(results, folder, {**receipt, "stamps": stamps})
    return True


def is_done(results: Path, job: Job) -> bool:
    receipt = read_receipt(results, job.folder)
    current = bool(receipt) and receipt["inputs"] == input_digests(results, job)
    return current and files_intact(results, job.folder, receipt)
