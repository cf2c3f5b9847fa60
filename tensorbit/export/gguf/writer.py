"""Write a GGUF file, one tensor at a time, and its Modelfile."""

import filecmp
import shutil
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from tensorbit.artifacts import write_bytes
from tensorbit.export.conversion import Conversion
from tensorbit.export.gguf import based, blocks
from tensorbit.export.gguf.about import describe_origin, describe_sampling
from tensorbit.export.gguf.architecture import Architecture
from tensorbit.export.gguf.modelfile import MODELFILE, modelfile, ollama_notes
from tensorbit.export.gguf.output import announce, write_announced
from tensorbit.export.gguf.prompts import Prompts
from tensorbit.export.gguf.tags import Matrices, describe_types, matrices_of
from tensorbit.export.gguf.tokenizer import describe_tokenizer
from tensorbit.export.staging import scratch_folder, staged
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.likeness import require_same_design
from tensorbit.formats.gguf.model import GgufModel
from tensorbit.formats.overwriting import occupied
from tensorbit.formats.store import Store
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.targets import GGUF

FLOAT_TYPES = {"bf16": GGMLQuantizationType.BF16, "fp16": GGMLQuantizationType.F16, "fp32": GGMLQuantizationType.F32}
SPARE_BYTES = 1536  # for the model's origin, the file's type, the rotary divisors and padding


def _require_exportable(store: Store) -> None:
    if not based.run_file(store):
        Architecture(store)


def check(store: Store) -> int:
    if based.run_file(store):
        return 0
    writer = _described(Architecture(store))
    with TemporaryDirectory() as folder:
        file = Path(folder, GGUF.weights_file)
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.close()
        return file.stat().st_size + SPARE_BYTES


def export(store: Store, folder: Path, documents: dict[str, bytes]) -> list[str]:
    _require_exportable(store)
    files = documents | {MODELFILE: modelfile(Vocabulary(store), GGUF.weights_file).encode()}
    with staged(folder, files, last=MODELFILE) as staging:
        return write_file(store, staging / GGUF.weights_file)


def export_file(store: Store, file: Path, force: bool) -> list[str]:
    """Write under a name of the user's. If another Modelfile lies beside it, ours is called NAME.Modelfile."""
    _require_exportable(store)
    text = modelfile(Vocabulary(store), file.name).encode()
    with scratch_folder(file.parent) as staging:
        written = staging / GGUF.weights_file
        notes = write_file(store, written)
        if file.exists() and not force and not filecmp.cmp(file, written, shallow=False):
            raise occupied(file)
        written.replace(file)
    beside = file.with_name(MODELFILE)
    if beside.exists() and beside.read_bytes() != text:
        beside = file.with_suffix(f".{MODELFILE}")
        notes.append(f"Another Modelfile is there already, so this model's is {beside}.")
    if beside.exists() and beside.read_bytes() != text and not force:
        notes[-1] = f"{beside} is not what this export would write, and is left as it is. --force replaces it."
    else:
        write_bytes(beside, text)
    return notes


def read_back(file: Path, store: Store, threads: int) -> Store:
    model = GgufModel(GgufFile(file), store, compact=True)
    require_same_design(model)
    return model


def _described(architecture: Architecture) -> GGUFWriter:
    writer = GGUFWriter(None, architecture.name)
    architecture.describe(writer)
    describe_tokenizer(writer, Vocabulary(architecture.store), architecture.shape.vocabulary)
    describe_sampling(writer, architecture.store)
    return writer


def matrices(store: Store) -> Matrices:
    """Those that the file would have."""
    if made := based.run_file(store):
        return matrices_of(GgufFile(made))
    architecture = Architecture(store)
    return _matrices(architecture, _conversion(architecture))


def _conversion(architecture: Architecture) -> Conversion:
    blueprint = architecture.blueprint
    return Conversion(architecture.store, GGUF, tables=(blueprint.embedding, blueprint.head))


def _matrices(architecture: Architecture, conversion: Conversion) -> Matrices:
    entries = architecture.store.entries
    return {
        exported_name: (_type_of(conversion, name), entries[name].count)
        for name, exported_name in architecture.tensor_names().items()
        if len(entries[name].shape) > 1
    }


def write_file(store: Store, file: Path) -> list[str]:
    """Returns notes on what it could not keep."""
    if made := based.run_file(store):
        shutil.copyfile(made, file)
        return []
    architecture = Architecture(store)
    conversion = _conversion(architecture)
    names = architecture.tensor_names()
    writer = _described(architecture)
    for name, exported_name in names.items():
        announce(writer, exported_name, store.entries[name].shape, _type_of(conversion, name))
    rope_tensors = architecture.rope_tensors()
    for name, divisors in rope_tensors.items():
        writer.add_tensor_info(name, divisors.shape, divisors.dtype, divisors.nbytes)
    describe_origin(writer, store)
    describe_types(writer, _matrices(architecture, conversion))

    weights = (architecture.in_row_order(name, _values(conversion, name)) for name in names)
    write_announced(writer, file, chain(weights, rope_tensors.values()))
    vocabulary = Vocabulary(store)
    return [*conversion.notes(), *architecture.notes(), *Prompts(vocabulary).notes(), *ollama_notes(vocabulary)]


def _type_of(conversion: Conversion, name: str) -> GGMLQuantizationType:
    entry = conversion.store.entries[name]
    if name in conversion.storage:
        return blocks.ggml_type(conversion.storage[name].number_format)
    return FLOAT_TYPES["fp32" if len(entry.shape) == 1 else entry.dtype]


def _values(conversion: Conversion, name: str) -> np.ndarray:
    if len(conversion.store.entries[name].shape) == 1:
        offset = conversion.blueprint.norm_offset(name) if conversion.blueprint else 0
        return conversion.vector(name) + np.float32(offset)  # llama.cpp's norms add nothing
    if name not in conversion.storage:
        return conversion.store.read(name)
    return blocks.packed_matrix(conversion, name)
