"""Free what no result needs. Nothing is written, so this works on a full disk."""

from collections.abc import Iterator

from tensorbit.artifacts import holding, try_lock
from tensorbit.errors import TensorbitError, warn
from tensorbit.pipeline.builder import Freed
from tensorbit.pipeline.definitions import MERGE, STAGES
from tensorbit.pipeline.integrity import LARGE_FILES, RECEIPT, Receipt, is_sound, read_receipt
from tensorbit.storage import WORK, Folder


def finished_jobs(results: Folder) -> dict[str, Receipt]:
    """By folder. Refuses a folder that has none."""
    receipts = {}
    for name in results.names(""):
        folder, _, file = name.rpartition("/")
        if file == RECEIPT and WORK not in folder and (receipt := read_receipt(results, folder)):
            receipts[folder] = receipt
    if not receipts:
        raise TensorbitError(f"{results.address} holds no results of Tensorbit. Name the folder with --results.")
    return receipts


def clean(results: Folder, downloads: bool) -> int:
    """Returns the bytes freed. Receipts stay, and prove that what was made from those files is current."""
    receipts = finished_jobs(results)
    lock = try_lock(results.root / ".lock")
    if lock is None:
        raise TensorbitError(f"A run is using {results.address}. Clean when it has ended.")
    freed = 0
    with holding(lock):
        for name in _spare_files(results, receipts, downloads):
            if stamp := results.stamp(name):
                freed += stamp.size
                results.remove(name)
                results.remove(f"{WORK}/{name}")
    return freed


def _spare_files(results: Folder, receipts: dict[str, Receipt], downloads: bool) -> Iterator[str]:
    merged = set()
    for folder, receipt in receipts.items():
        if receipt.stage != MERGE.name:
            continue
        if is_sound(results, receipt):
            merged.add(folder)
        else:
            warn(f"{folder}/model.tbm is damaged or missing, so its shards are kept. Run again to merge them.")
    for folder, receipt in receipts.items():
        is_spare = {
            Freed.NEVER: False,
            Freed.ALWAYS: True,
            Freed.ONCE_MERGED: folder.rpartition("/")[0] in merged,
            Freed.ON_REQUEST: downloads,
        }
        if receipt.stage in STAGES and is_spare[STAGES[receipt.stage].freed]:
            yield from (name for name in receipt.files if name.endswith(LARGE_FILES))
