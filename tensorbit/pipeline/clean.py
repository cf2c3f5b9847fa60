"""Free what no result needs. Nothing is written, so this works on a full disk."""

from tensorbit.artifacts import holding, try_lock
from tensorbit.errors import TensorbitError, warn
from tensorbit.pipeline.integrity import BULK, RECEIPT, SPARE, read_receipt, unsound
from tensorbit.storage import WORK, Folder


def clean(results: Folder, downloads: bool) -> int:
    """Returns the bytes freed. Receipts stay, and prove that what was made from those files is current."""
    folders = [name.rpartition("/")[0] for name in results.names("") if name.endswith(f"/{RECEIPT}")]
    receipts = {folder: found for folder in folders if (found := read_receipt(results, folder)) and WORK not in folder}
    if not receipts:
        raise TensorbitError(f"{results.address} holds no results of Tensorbit. Name the folder with --results.")
    if (lock := try_lock(results.root / ".lock")) is None:
        raise TensorbitError(f"A run is using {results.address}. Clean when it has ended.")
    with holding(lock):
        merged = {
            folder: not any(unsound(results, receipt))
            for folder, receipt in receipts.items()
            if receipt["stage"] == "merge"
        }
        for folder in (folder for folder, sound in merged.items() if not sound):
            warn(f"{folder}/model.tbm is damaged or missing, so its shards are kept. Run again to merge them.")
        freed = 0
        for folder, receipt in receipts.items():
            spare = {"download": downloads, "prune": merged.get(folder.rpartition("/")[0], False)}
            for name in receipt["files"] if spare.get(receipt["stage"], receipt["stage"] in SPARE) else ():
                if name.endswith(BULK) and (stamp := results.stamp(name)):
                    freed += stamp[0]
                    results.remove(name)
                    results.remove(f"{WORK}/{name}")
    return freed
