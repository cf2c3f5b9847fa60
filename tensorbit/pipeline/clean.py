"""Free what no result needs, or remove runs. Nothing is written, so this works on a full disk."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensorbit.artifacts import holding, try_lock
from tensorbit.errors import TensorbitError, warn
from tensorbit.pipeline.builder import Freed
from tensorbit.pipeline.definitions import STAGES
from tensorbit.pipeline.integrity import LARGE_FILES, Receipt, is_sound
from tensorbit.pipeline.making import MERGE
from tensorbit.pipeline.runs import Run, jobs_that_read
from tensorbit.pipeline.user_files import written_by_user
from tensorbit.storage import WORK, Folder


class SpareFiles(NamedTuple):
    """Files by their names under the results. Receipts stay, and prove that what was made from them is current."""

    intermediates: list[str]
    downloads: list[str]
    unfinished: list[str]


@contextmanager
def locked(results: Folder) -> Iterator[None]:
    """A cluster's jobs outlive a killed run, so their own locks count too."""
    in_use = TensorbitError(f"A run is using {results.address}. Clean when it has ended.")
    lock = try_lock(results.root / ".lock")
    if lock is None:
        raise in_use
    with holding(lock):
        for path in list((results.root / WORK).rglob("*.lock")):
            job_lock = try_lock(path)
            if job_lock is None:
                raise in_use
            job_lock.release()
        yield


def spare_files(results: Folder, receipts: dict[str, Receipt]) -> SpareFiles:
    merged = set()
    for folder, receipt in receipts.items():
        if receipt.stage != MERGE.name:
            continue
        if is_sound(results, receipt):
            merged.add(folder)
        else:
            warn(f"{folder}/model.tbm is damaged or missing, so its shards are kept. Run again to merge them.")
    spare = SpareFiles([], [], _unfinished_files(results))
    for folder, receipt in receipts.items():
        freed = STAGES[receipt.stage].freed if receipt.stage in STAGES else Freed.NEVER
        large = [name for name in receipt.files if name.endswith(LARGE_FILES)]
        large += [f"{WORK}/{name}" for name in large]
        if freed == Freed.ON_REQUEST:
            spare.downloads.extend(large)
        elif freed == Freed.ALWAYS or (freed == Freed.ONCE_MERGED and folder.rpartition("/")[0] in merged):
            spare.intermediates.extend(large)
    return spare


def _unfinished_files(results: Folder) -> list[str]:
    """What jobs have left in the work folder, but for the second names of finished files. Its top is the run's own."""
    names = []
    for name in results.names(WORK):
        final_name = name.removeprefix(f"{WORK}/")
        if "/" in final_name and not name.endswith(".lock") and results.stamp(name) != results.stamp(final_name):
            names.append(name)
    return names


def run_files(results: Folder, receipts: dict[str, Receipt], run: Run) -> list[str]:
    """All that belongs to this run alone, with its logs and its unfinished work."""
    places = []
    for folder in _folders_of(receipts, run):
        path = PurePosixPath(folder)
        log = f"{MERGE.name}-{path.name}" if folder == run.recipe_folder else path.name
        places += [folder, f"{WORK}/{folder}", f"{path.parent}/logs/{log}.log", f"{path.parent}/logs/{log}.tsv"]
    return sorted({name for place in places for name in results.names(place)})


def _folders_of(receipts: dict[str, Receipt], run: Run) -> list[str]:
    return [run.folder, *jobs_that_read(receipts, run.folder)]


def require_unshared(chosen: Collection[Run], runs: list[Run]) -> None:
    """A distilled model lies in the folder of the run that it started from, and is checked against that."""
    for run in chosen:
        distilled = [other.id for other in runs if other.folder.startswith(f"{run.folder}/") and other not in chosen]
        if distilled:
            ids = " ".join(distilled)
            raise TensorbitError(f"{ids} was distilled from {run.id}. Keep both, or name both: {run.id} {ids}.")


def remove_run(results: Folder, receipts: dict[str, Receipt], run: Run) -> int:
    """Returns the bytes freed. What the user wrote in the run's folders stays."""
    names = run_files(results, receipts, run)
    kept = written_by_user(results, names, receipts.values())
    for name in kept:
        warn(f"{results.address}/{name} is not as Tensorbit wrote it, so it is kept.")
    freed = free(results, set(names) - set(kept))
    for folder in _folders_of(receipts, run):
        _remove_if_empty(results.root / folder)
        shutil.rmtree(results.root / WORK / folder, ignore_errors=True)
    return freed


def _remove_if_empty(top: Path) -> None:
    """With the empty folders below it, which Snakemake would take for outputs."""
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()


def free(results: Folder, names: Collection[str]) -> int:
    """Returns the bytes freed."""
    freed = bytes_in(results, names)
    for name in names:
        results.remove(name)
    return freed


def bytes_in(results: Folder, names: Collection[str]) -> int:
    """A file and its second name in the work folder count once."""
    sizes = {}
    for name in names:
        if stamp := results.stamp(name):
            sizes[name.removeprefix(f"{WORK}/"), *stamp] = stamp.size
    return sum(sizes.values())
