"""Write the file that the target runs, beside model.tbm."""

import shutil
from pathlib import Path

from tensorbit.compress.inventory import take_inventory
from tensorbit.errors import TensorbitError
from tensorbit.evaluate.results import ExportResult
from tensorbit.export.exporters import exporter
from tensorbit.export.gguf import based, locating
from tensorbit.export.staging import licence_documents
from tensorbit.formats.container import Container
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.layout import LAYOUT, Layout
from tensorbit.models.network import Network
from tensorbit.pipeline.making import ExportSettings
from tensorbit.progress import size
from tensorbit.stages.context import JobContext
from tensorbit.targets import TARGETS


def _open_base(job: JobContext) -> GgufFile:
    return GgufFile(Path(min(job.request.job.user_files)))


def locate(job: JobContext) -> None:
    """Find the source's matrices in the file of `gguf_base`, and refuse one of another model."""
    base = _open_base(job)
    network = Network(job.open_source())
    inventory = take_inventory(network)
    layout = locating.locate(base, network, inventory)
    layout.write(job.output / LAYOUT)
    locating.base_facts(base, layout, network, inventory).write(job.output / "base.json")


def export(job: JobContext[ExportSettings]) -> None:
    """It writes no model card, since the verdict is not known yet. `tensorbit export` and `push` do."""
    target = TARGETS[job.settings.target]
    store = Container(job.input("model", "model.tbm"))
    beside = job.output.parent
    folder = beside / target.name
    shutil.rmtree(folder, ignore_errors=True)  # of an attempt that was killed
    if job.has("layout"):
        notes = based.export(store, _open_base(job), Layout.read(job.input("layout", LAYOUT)), folder)
    else:
        notes = exporter(target.name).export(store, folder, licence_documents(store))
    if not target.is_folder:
        for name in target.outputs:
            (folder / name).replace(beside / name)
        shutil.rmtree(folder)

    file_bytes = (beside / target.weights_file).stat().st_size
    prediction = job.plan().prediction
    if prediction and file_bytes > prediction.size:
        raise TensorbitError(
            f"{target.weights_file} takes {size(file_bytes)}, and its plan allows {size(prediction.size)}. "
            "Lower max_size, or use another target."
        )
    ExportResult(file_bytes=file_bytes, notes=notes).write(job.output / "export.json")
