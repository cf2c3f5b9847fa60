"""What a user wrote among the results: a file that no job made, or one that has changed since. None is ever lost."""

import filecmp
import itertools
from collections.abc import Collection, Iterable

from tensorbit.artifacts import link
from tensorbit.errors import warn
from tensorbit.pipeline.definitions import DOWNLOAD
from tensorbit.pipeline.integrity import CLUTTER, RECEIPT, Receipt, find_faults, is_editable, read_receipt
from tensorbit.storage import WORK, Folder

# Nobody edits a container or a receipt, so one that has changed is damaged.
OUR_ENDINGS = (*CLUTTER, ".part", "/model.tbm", f"/{RECEIPT}")
KEPT_SUFFIX = ".yours"


def has_our_name(name: str) -> bool:
    """Whether a file is Tensorbit's, with or without a receipt that lists it."""
    is_benchmark = "/logs/" in name and name.endswith(".tsv")
    return name.startswith(f"{WORK}/") or name.endswith(OUR_ENDINGS) or is_benchmark


def written_by_user(results: Folder, names: Collection[str], receipts: Iterable[Receipt]) -> list[str]:
    """Those of `names` that none of the receipts vouches for."""
    unknown = {name for name in names if not has_our_name(name)}
    for receipt in receipts:
        listed = {name: sha256 for name, sha256 in receipt.files.items() if name in unknown}
        faults = find_faults(results, receipt.replace(files=listed))
        changed = {*faults.damaged, *faults.edited}
        if receipt.stage == DOWNLOAD.name:  # damaged weights are fetched again
            changed = {name for name in changed if not name.endswith(".safetensors")}
        unknown -= listed.keys() - changed
    return sorted(unknown)


def move_aside(results: Folder, folder: str, outputs: Collection[str]) -> None:
    """Call before a job runs again, since Snakemake then deletes its outputs."""
    receipt = read_receipt(results, folder)
    for output in outputs:
        names = results.names(output)
        suspects = written_by_user(results, names, [receipt]) if receipt else filter(is_editable, names)
        for name in suspects:
            kept_name = _free_name(results, name, output)
            link(results.fetch(name), results.root / kept_name)
            results.store(kept_name)
            results.remove(name)
            warn(f"{name} is not as Tensorbit wrote it, and its step runs again. It is kept as {kept_name}.")


def _free_name(results: Folder, name: str, output: str) -> str:
    """Beside the output, which is the file or a folder that holds it. A name that holds the same bytes is free."""
    for number in itertools.count(1):
        suffix = KEPT_SUFFIX if number == 1 else f"{KEPT_SUFFIX}-{number}"
        kept_name = output + suffix + name.removeprefix(output)
        if not results.stamp(kept_name) or filecmp.cmp(results.fetch(kept_name), results.fetch(name), shallow=False):
            break
    return kept_name
