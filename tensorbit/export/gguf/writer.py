"""Write a GGUF file, one tensor at a time, and its Modelfile."""

import filecmp
import math
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType

from tensorbit.artifacts import write_bytes
from tensorbit.export.conversion import Conversion
from tensorbit.export.gguf import blocks
from tensorbit.export.gguf.architecture import Architecture
from tensorbit.export.gguf.modelfile import modelfile
from tensorbit.export.gguf.tokenizer import describe_tokenizer
from tensorbit.export.staging import staged
from tensorbit.formats.llama import EMBEDDING, HEAD
from tensorbit.formats.overwriting import occupied
from tensorbit.formats.store import Store
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.targets import GGUF

MODELFILE = "Modelfile"
FLOAT_TYPES = {"bf16": GGMLQuantizationType.BF16, "fp16": GGMLQuantizationType.F16, "fp32": GGMLQuantizationType.F32}
SPARE_BYTES = 1024  # for the name, the file's type, the rotary divisors and padding


def check(store: Store) -> int:
    writer = _described(Architecture(store))
    with TemporaryDirectory() as folder:
        file = Path(folder, GGUF.weights_file)
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.close()
        return file.stat().st_size + SPARE_BYTES


def export(store: Store, folder: Path, documents: dict[str, bytes]) -> list[str]:
    architecture = Architecture(store)
    files = documents | {MODELFILE: modelfile(Vocabulary(store), GGUF.weights_file).encode()}
    with staged(folder, files, last=MODELFILE) as staging:
        return _write(architecture, staging / GGUF.weights_file)


def export_file(store: Store, file: Path, force: bool) -> list[str]:
    """Write under a name of the user's. If another Modelfile lies beside it, ours is called NAME.Modelfile."""
    architecture = Architecture(store)
    file.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=file.parent, prefix=".unfinished-") as staging:
        written = Path(staging, file.name)
        notes = _write(architecture, written)
        if file.exists() and not force and not filecmp.cmp(file, written, shallow=False):
            raise occupied(file)
        written.replace(file)
    text = modelfile(Vocabulary(store), file.name).encode()
    beside = file.with_name(MODELFILE)
    if beside.exists() and beside.read_bytes() != text:
        beside = file.with_suffix(f".{MODELFILE}")
        notes.append(f"Another Modelfile is there already, so this model's is {beside}.")
    write_bytes(beside, text)
    return notes


def _described(architecture: Architecture) -> GGUFWriter:
    writer = GGUFWriter(None, architecture.name)
    architecture.describe(writer)
    describe_tokenizer(writer, Vocabulary(architecture.store), architecture.shape.vocabulary)
    return writer


def _write(architecture: Architecture, file: Path) -> list[str]:
    store = architecture.store
    conversion = Conversion(store, GGUF, tables=(EMBEDDING, HEAD))
    names = architecture.tensor_names()
    writer = _described(architecture)
    weights_by_type: Counter[GGMLQuantizationType] = Counter()
    for name, exported_name in names.items():
        entry = store.entries[name]
        kind = _type_of(conversion, name)
        byte_shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
        writer.add_tensor_info(exported_name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), raw_dtype=kind)
        weights_by_type[kind] += entry.count
    divisors = architecture.rope_divisors()
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    writer.add_name(Path(store.source_name).name or "model")
    writer.add_file_type(_file_type(weights_by_type.most_common(1)[0][0]))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    try:
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in names:
            writer.write_tensor_data(architecture.in_row_order(name, _values(conversion, name)))
        if divisors is not None:
            writer.write_tensor_data(divisors)
    finally:
        writer.close()

    notes = conversion.notes()
    if architecture.context < architecture.positions:
        notes.append(
            f"llama.cpp has no sliding window for this model, so its context is {architecture.context} tokens."
        )
    return notes


def _type_of(conversion: Conversion, name: str) -> GGMLQuantizationType:
    entry = conversion.store.entries[name]
    if name in conversion.storage:
        return blocks.ggml_type(conversion.storage[name].number_format)
    return FLOAT_TYPES["fp32" if len(entry.shape) == 1 else entry.dtype]


def _file_type(commonest: GGMLQuantizationType) -> LlamaFileType:
    """It is only a label, which llama.cpp and Ollama show."""
    if commonest == GGMLQuantizationType.F32:
        return LlamaFileType.ALL_F32
    label = f"MOSTLY_{commonest.name}"
    return LlamaFileType[label if label in LlamaFileType.__members__ else f"{label}_M"]  # a mixture around a K type


def _values(conversion: Conversion, name: str) -> np.ndarray:
    if len(conversion.store.entries[name].shape) == 1:
        return conversion.vector(name)
    if name not in conversion.storage:
        return conversion.store.read(name)
    number_format = conversion.storage[name].number_format
    pieces = []
    for rows, expected in conversion.rows(name):
        packed = blocks.pack(rows)
        with np.errstate(invalid="ignore"):
            conversion.require_same(name, gguf.dequantize(packed, blocks.ggml_type(number_format)), expected)
        pieces.append(packed)
    return np.concatenate(pieces)
