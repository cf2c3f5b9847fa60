"""Write the file that the target runs, beside model.tbm."""

import shutil

from tensorbit.errors import TensorbitError
from tensorbit.evaluate.results import ExportResult
from tensorbit.export.exporters import exporter
from tensorbit.export.staging import licence_documents
from tensorbit.formats.container import Container
from tensorbit.pipeline.definitions import ExportSettings
from tensorbit.progress import size
from tensorbit.stages.context import JobContext
from tensorbit.targets import TARGETS


def export(job: JobContext[ExportSettings]) -> None:
    """It writes no model card, since the verdict is not known yet. `tensorbit export` and `push` do."""
    target = TARGETS[job.settings.target]
    store = Container(job.input("model", "model.tbm"))
    beside = job.output.parent
    folder = beside / target.name
    shutil.rmtree(folder, ignore_errors=True)  # of an attempt that was killed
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
