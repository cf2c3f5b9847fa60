"""Receipts: Snakemake notices a missing file, and these notice a damaged or an outdated one."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorbit.artifacts import digest, file_digest, read_sealed, write_sealed
from tensorbit.pipeline.builder import Freed
from tensorbit.pipeline.definitions import STAGES
from tensorbit.pipeline.graph import PLAN_ROLE, Graph, Job
from tensorbit.pipeline.inputs import SourceModel
from tensorbit.pipeline.making import DOWNLOAD
from tensorbit.records import Record
from tensorbit.storage import WORK, Folder
from tensorbit.targets import TARGETS

RECEIPT = "receipt.json"
LARGE_FILES = (".part", ".safetensors", ".gguf")  # the ones that `clean` frees
CLUTTER = (".snakemake_timestamp", ".lock", ".log", ".done", ".partial", "/error.txt")  # most from results folder 1
EXPORTED = tuple(f"/{output}/" for target in TARGETS.values() for output in target.outputs)
EXPORTED_WEIGHTS = (".gguf", ".safetensors", ".onnx", ".onnx.data")


class Origin(Record):
    """What a job's files are made from."""

    stage: str
    version: int = 1
    inputs: dict[str, str | None]  # by role, the digest in the receipt of each job that it needs


class Receipt(Origin):
    """receipt.json"""

    files: dict[str, str]  # the sha256 of each, by its name under the results
    stamps: dict[str, list[int | str]]  # which tell without hashing that a file is untouched
    digest: str  # of all its files
    seconds: float
    peak_bytes: int

    def covers(self, role: str) -> bool:
        """A job that ran before there were plans followed the one that its settings give."""
        return role != PLAN_ROLE or role in self.inputs

    def is_from(self, origin: Origin, model: SourceModel) -> bool:
        is_of_first_release = "version" not in self.model_fields_set
        if is_of_first_release and model.is_state_space and self.stage != DOWNLOAD.name:
            return False
        inputs = {role: value for role, value in origin.inputs.items() if self.covers(role)}
        return (self.stage, self.version, self.inputs) == (origin.stage, origin.version, inputs)


def read_receipt(results: Folder, folder: str) -> Receipt | None:
    """None if it is missing or damaged."""
    name = f"{folder}/{RECEIPT}"
    sealed = read_sealed(results.fetch(name)) if results.stamp(name) else None
    return Receipt.model_validate(sealed) if sealed else None


def current_origin(results: Folder, job: Job) -> Origin:
    """What the job would be made from now."""
    receipts = {role: read_receipt(results, folder) for role, folder in job.needs.items()}
    inputs = {role: receipt.digest if receipt else None for role, receipt in receipts.items()}
    return Origin(stage=job.stage, version=STAGES[job.stage].version, inputs=inputs)


def issue_receipt(
    results: Folder, folder: str, names: list[str], origin: Origin, seconds: float, peak_bytes: int
) -> None:
    with ThreadPoolExecutor(4) as pool:
        hashes = dict(zip(names, pool.map(file_digest, map(results.fetch, names)), strict=True))
    receipt = Receipt(
        **dict(origin),
        files=hashes,
        stamps={name: _stamp(results, name) for name in names},
        digest=digest(hashes),
        seconds=seconds,
        peak_bytes=peak_bytes,
    )
    write_sealed(results.root / folder / RECEIPT, receipt.as_json())


def _stamp(results: Folder, name: str) -> list[int | str]:
    """As a receipt holds it: the file's size comes first. Empty for a missing file."""
    return list(results.stamp(name) or ())


class Faults(NamedTuple):
    missing: list[str]
    damaged: list[str]
    edited: list[str]  # changed by the user, who may do that


def is_editable(name: str) -> bool:
    """Whether a file comes with exported weights, as a Modelfile or a config does. No job reads such a file."""
    return any(output in f"{name}/" for output in EXPORTED) and not name.endswith(EXPORTED_WEIGHTS)


def find_faults(results: Folder, receipt: Receipt) -> Faults:
    """Only a file that has been touched, moved or copied is hashed again."""
    faults = Faults([], [], [])
    for name, sha256 in receipt.files.items():
        stamp = _stamp(results, name)
        if not stamp:
            faults.missing.append(name)
        elif stamp != receipt.stamps[name] and file_digest(results.fetch(name)) != sha256:
            changed = faults.edited if is_editable(name) else faults.damaged
            changed.append(name)
    return faults


def is_sound(results: Folder, receipt: Receipt) -> bool:
    faults = find_faults(results, receipt)
    return not faults.missing and not faults.damaged


def restamp(results: Folder, folder: str, receipt: Receipt) -> None:
    """Vouch for files that were just made or checked, and that Snakemake has since touched or uploaded."""
    stamps = dict(receipt.stamps)
    for name, then in receipt.stamps.items():
        now = _stamp(results, name)
        if now and now[0] == then[0] and not is_editable(name):  # a stamp would hide an edit of the same length
            stamps[name] = now
    if stamps != receipt.stamps:
        write_sealed(results.root / folder / RECEIPT, receipt.replace(stamps=stamps).as_json())
        results.store(f"{folder}/{RECEIPT}")


@dataclass
class Audit:
    """Jobs, by folder."""

    due: list[str] = field(default_factory=list)  # unfinished, unsound or forced; after one of those; or needed again
    cleaned: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)  # files, and not jobs
    faults: dict[str, str] = field(default_factory=dict)  # why files that are there cannot be used


def audit(results: Folder, graph: Graph, forced: Collection[str], wanted: Collection[str]) -> Audit:
    """Changes nothing. `wanted` jobs are made again if they were cleaned."""
    found = Audit()
    for folder, job in graph.jobs.items():
        receipt = read_receipt(results, folder)
        if receipt is None:
            found.faults[folder] = f"{folder} has no sound receipt"
            found.due.append(folder)
            continue
        missing, damaged, edited = find_faults(results, receipt)
        found.edited += edited
        needs = [need for role, need in job.needs.items() if receipt.covers(role)]
        waits = folder in forced or any(need in found.due for need in needs)
        if damaged:
            found.faults[folder] = f"{damaged[0]} is damaged"
            found.damaged.append(folder)
        elif not waits and not receipt.is_from(current_origin(results, job), graph.model):
            found.faults[folder] = f"{folder} was made from other inputs, or by an older version"
        elif missing:
            found.faults[folder] = f"{missing[0]} was deleted"
            if STAGES[job.stage].freed != Freed.NEVER and all(name.endswith(LARGE_FILES) for name in missing):
                found.cleaned.append(folder)
        can_stay_cleaned = folder in found.cleaned and folder not in wanted
        if waits or (folder in found.faults and not can_stay_cleaned):
            found.due.append(folder)
    for folder, job in reversed(graph.jobs.items()):
        if folder in found.due:
            found.due += [need for need in job.needs.values() if need in found.cleaned and need not in found.due]
    return found


def drop_work(results: Folder, outputs: Collection[str]) -> None:
    """Remove a job's progress, and the second names of its outputs, from a bucket and from this machine."""
    for place in (results, Folder(results.root)):
        for name in {name for output in outputs for name in place.names(f"{WORK}/{output}")}:
            place.remove(name)
