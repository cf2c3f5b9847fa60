"""The stages that check a shard against its plan and its source, and a distilled model against its start."""

import numpy as np

from tensorbit.artifacts import write_json
from tensorbit.dtypes import bits, decode
from tensorbit.encodings import QuantizedEncoding
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.pipeline.making import ShardSettings
from tensorbit.pipeline.steps import shard_name
from tensorbit.planning.form import Form
from tensorbit.planning.plan import Plan
from tensorbit.progress import track
from tensorbit.stages.context import JobContext
from tensorbit.stages.parts import layer_results, open_parts


def verify(job: JobContext[ShardSettings]) -> None:
    """Leaves the hashes of every tensor that it has checked."""
    source = job.open_source()
    plan = job.plan()
    hashes = {}
    for part in track(open_parts(job.input("shard")), f"verify {shard_name(job.request.job)}"):
        verify_store(part)
        require_planned(part, plan)
        moved_biases = _moved_biases(part)
        for name in part.entries:
            if fault := _fault(part, source, name, is_table=name in plan.tables, is_moved=name in moved_biases):
                raise TensorbitError(f"{name} in {part.path} {fault}. Delete that file, and run again.")
            hashes[name] = part.hashes(name)
    write_json(job.output / "verified.json", hashes)


def require_planned(store: Store, plan: Plan) -> None:
    for name, entry in store.entries.items():
        if Form.of(entry) != plan.tensors[name]:
            raise TensorbitError(
                f"{name} in {store.path} is {Form.of(entry)}, and the plan has it {plan.tensors[name]}. "
                "That file is from another plan: delete it, and run again."
            )


def _moved_biases(part: Container) -> set[str]:
    """A rearranged layer's bias moves with its rows."""
    weights = [name for layer in layer_results(part) if layer.rearranged for name in layer.tensors]
    return {name.removesuffix("weight") + "bias" for name in weights}


def _fault(part: Container, source: Store, name: str, is_table: bool, is_moved: bool) -> str | None:
    """A block's layer may be far from its source, since it repairs the layers before it."""
    entry = part.entries[name]
    original = source.entries[name]
    if entry.shape != original.shape or entry.dtype != original.dtype:
        return "has the wrong shape or type"
    is_copy = not (Form.of(entry).changes or is_moved)
    if is_copy and not np.array_equal(bits(part.read(name)), bits(source.read(name))):
        return "is not pruned, and yet differs from the source"
    encoded = part.encoded(name)
    if is_table and isinstance(encoded, QuantizedEncoding) and not _is_near(encoded, source, name):
        return "is further from the source than rounding explains"
    return None


def _is_near(table: QuantizedEncoding, source: Store, name: str) -> bool:
    """Whether the error is less than if every weight had missed by its format's widest step. Rounding gives 1/12."""
    entry = table.entry
    assert entry.number_format is not None
    widest_step = np.diff(entry.number_format.levels).max()
    original = source.read(name).reshape(entry.matrix)
    error = allowed = 0.0
    for first, last in table.chunks(0, len(original)):
        rows = table.quantized(first, last)
        error += np.square(rows.weights() - decode(original[first:last], entry.dtype)).sum(dtype=float)
        factors = np.add.reduceat(np.square(rows.factors), range(0, len(rows.factors), entry.number_format.group_size))
        allowed += widest_step**2 * (np.square(rows.scales, dtype=float) @ factors).sum()
    return error <= allowed


def verify_distilled(job: JobContext) -> None:
    """Only the blocks' compressed layers, norms and biases may differ, and those only in their values."""
    plan = job.plan()
    distilled = Container(job.input("model", "model.tbm"))
    start = Container(job.input("start", "model.tbm"))
    verify_store(distilled)
    same_files = all(distilled.files[name]() == read() for name, read in start.files.items())
    if distilled.entries != start.entries or not same_files:
        raise TensorbitError(
            f"{distilled.path} has other tensors or files than {start.path}. Delete it, and run again."
        )
    for name, entry in distilled.entries.items():
        is_trained = (plan.tensors[name].changes and name not in plan.tables) or len(entry.shape) == 1
        if not is_trained and distilled.hashes(name) != start.hashes(name):
            raise TensorbitError(
                f"{name} in {distilled.path} changed, and is not trained. Delete that file, and run again."
            )
    write_json(job.output / "verified.json", {name: distilled.hashes(name) for name in distilled.entries})
