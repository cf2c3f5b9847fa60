"""What a user wrote among the results: a file that no job made, or one that has changed since. None is ever lost."""

import filecmp
import itertools
import re
from collections.abc import Collection, Iterable

from tensorbit.artifacts import link
from tensorbit.errors import warn
from tensorbit.pipeline.definitions import STAGES
from tensorbit.pipeline.integrity import RECEIPT, Receipt, find_faults, is_editable, read_receipt
from tensorbit.pipeline.making import DOWNLOAD
from tensorbit.storage import WORK, Folder

KEPT_SUFFIX = ".yours"
JOB = r"[\w-]+-[0-9a-f]{12}"  # the name of a job's folder, or of a recipe's
# What is ours even if no receipt lists it. Nobody edits a container or a receipt, so one that has changed is damaged.
OUR_NAMES = re.compile(
    rf"""
    {re.escape(WORK)}/.*
    | .*/\.snakemake_timestamp
    | .*/{JOB}/(export/)?{re.escape(RECEIPT)}
    | .*/{JOB}/model\.tbm
    | .*/{JOB}/(outside|snapshot|final|windows|fisher|(block|states|gradient)-\d+)\.part
    | .*/logs/({JOB}|export-job)\.(log|tsv)
    | .*/{JOB}/(\.lock|\..+\.\d+\.partial|({"|".join(STAGES)})\.(done|log)|error\.txt)  # of results folder 1
    """,
    re.VERBOSE | re.DOTALL,
)


def has_our_name(name: str) -> bool:
    return OUR_NAMES.fullmatch(name) is not None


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
