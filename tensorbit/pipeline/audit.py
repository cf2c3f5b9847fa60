"""Find the jobs that must run, from the receipts alone; and free what no result needs."""

from pathlib import Path

from tensorbit.artifacts import try_lock
from tensorbit.errors import TensorbitError
from tensorbit.pipeline.jobs import Job, input_digests, is_done, read_receipt, save_receipt

INTERMEDIATE = ("calibrate", "gradients")
LOCK = ".lock"


def pending_jobs(results: Path, jobs: dict[str, Job]) -> set[str]:
    """Jobs whose files are missing or damaged, all that read those, and any cleaned job that they read."""
    pending, cleaned = set[str](), set[str]()
    for folder, job in jobs.items():
        receipt = read_receipt(results, folder)
        if pending.intersection(job.needs.values()):
            pending.add(folder)
        elif receipt.get("cleaned") and receipt["inputs"] == input_digests(results, job):
            cleaned.add(folder)
        elif not is_done(results, job):
            pending.add(folder)
    for folder, job in reversed(jobs.items()):
        if folder in pending:
            pending |= cleaned.intersection(job.needs.values())
    return pending


def discard(results: Path, folder: str) -> None:
    """Remove a job's own files, with its progress. Folders inside belong to other jobs."""
    for path in (results / folder).glob("*"):
        if path.is_file() and path.name not in (LOCK, "model.tbm"):
            path.unlink()


def clean(results: Path, downloads: bool) -> int:
    """Delete intermediates, keeping their receipts. Returns the bytes freed."""
    if not (results / "inputs.json").is_file():
        raise TensorbitError(f"{results} holds no results of Tensorbit. Name the folder with --results.")
    lock = try_lock(results / LOCK)
    if lock is None:
        raise TensorbitError(f"A run is using {results}. Clean when it has ended.")
    freed = 0
    with lock:
        for path in sorted([*results.glob("*/*/receipt.json"), *results.glob("*/*/*/receipt.json")]):
            folder = str(path.parent.relative_to(results))
            receipt = read_receipt(results, folder)
            if _is_spare(results, folder, receipt.get("stage"), downloads):
                save_receipt(results, folder, {**receipt, "cleaned": True})
                for file in (results / name for name in receipt["files"]):
                    if file.suffix in (".part", ".safetensors") and file.is_file():
                        freed += file.stat().st_size
                        file.unlink()
    return freed


def _is_spare(results: Path, folder: str, stage: str | None, downloads: bool) -> bool:
    if stage == "prune":  # the shards of a run that has not merged yet are its only copy
        return bool(read_receipt(results, folder.rpartition("/")[0]))
    return stage in INTERMEDIATE or (downloads and stage == "download")
