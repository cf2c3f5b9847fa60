"""Receipts: Snakemake notices a missing file, and these notice a damaged or an outdated one."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorbit.artifacts import digest, file_digest, read_sealed, write_sealed
from tensorbit.pipeline.keys import Job, Plan
from tensorbit.storage import WORK, Folder

RECEIPT = "receipt.json"
SPARE = ("download", "calibrate", "gradients", "prune")  # no result needs their bulk, so `clean` may free it
BULK = (".part", ".safetensors")
Receipt = dict[str, Any]


def read_receipt(results: Folder, folder: str) -> Receipt:
    name = f"{folder}/{RECEIPT}"
    return read_sealed(results.fetch(name)) if results.stamp(name) else {}


def expected(results: Folder, job: Job) -> Receipt:
    """What a receipt must say of the job's inputs, to be current."""
    inputs = {role: read_receipt(results, folder).get("digest") for role, folder in job.needs.items()}
    return {"stage": job.stage, "version": job.version, "inputs": inputs}


def is_current(receipt: Receipt, wanted: Receipt) -> bool:
    return wanted.items() <= {"version": 1, **receipt}.items()


def issue_receipt(results: Folder, folder: str, names: list[str], facts: Receipt) -> None:
    with ThreadPoolExecutor(4) as pool:
        hashes = dict(zip(names, pool.map(file_digest, map(results.fetch, names)), strict=True))
    proof = {"files": hashes, "stamps": {name: results.stamp(name) for name in names}, "digest": digest(hashes)}
    write_sealed(results.root / folder / RECEIPT, {**facts, **proof})


def unsound(results: Folder, receipt: Receipt) -> tuple[list[str], list[str]]:
    """The missing and the damaged files. Only one that has been touched, moved or copied is hashed again."""
    stamps = {name: results.stamp(name) for name in receipt["files"]}
    touched = [name for name, now in stamps.items() if now and now != receipt["stamps"][name]]
    damaged = [name for name in touched if file_digest(results.fetch(name)) != receipt["files"][name]]
    return [name for name, now in stamps.items() if not now], damaged


def restamp(results: Folder, folder: str, receipt: Receipt) -> None:
    """Vouch for files that were just made or checked, and that Snakemake has since touched or uploaded."""
    stamps = dict(receipt.get("stamps", {}))
    for name, then in stamps.items():
        stamps[name] = now if (now := results.stamp(name)) and now[0] == then[0] else then
    if stamps and stamps != receipt["stamps"]:
        write_sealed(results.root / folder / RECEIPT, {**receipt, "stamps": stamps})
        results.store(f"{folder}/{RECEIPT}")


@dataclass
class Audit:
    """Jobs, by folder."""

    due: list[str] = field(default_factory=list)  # unfinished, unsound or forced; after one of those; or needed again
    cleaned: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # why files that are there cannot be used


def audit(results: Folder, plan: Plan, forced: Collection[str], wanted: Collection[str]) -> Audit:
    """Changes nothing. `wanted` jobs are made again if they were cleaned."""
    found = Audit()
    for folder, job in plan.jobs.items():
        receipt = read_receipt(results, folder)
        missing, damaged = unsound(results, receipt) if receipt else ([], [])
        waits = folder in forced or any(need in found.due for need in job.needs.values())
        if damaged:
            found.faults[folder] = f"{damaged[0]} is damaged"
        elif not receipt:
            found.faults[folder] = f"{folder} has no sound receipt"
        elif not waits and not is_current(receipt, expected(results, job)):
            found.faults[folder] = f"{folder} was made from other inputs, or by an older version"
        elif missing:
            found.faults[folder] = f"{missing[0]} was deleted"
            if job.stage in SPARE and all(name.endswith(BULK) for name in missing):
                found.cleaned.append(folder)
        if waits or (folder in found.faults and (folder not in found.cleaned or folder in wanted)):
            found.due.append(folder)
    for folder, job in reversed(plan.jobs.items()):
        if folder in found.due:
            found.due += [need for need in job.needs.values() if need in found.cleaned and need not in found.due]
    return found


def error_file(results: Folder, folder: str) -> Path:
    """The controller prints what this holds, once and last."""
    return results.root / WORK / f"{folder}.error"


def drop_work(results: Folder, outputs: Collection[str]) -> None:
    """Remove a job's progress, and the second names of its outputs."""
    for place in (results, Folder(results.root)):
        for name in {name for output in outputs for name in place.names(f"{WORK}/{output}")}:
            place.remove(name)
