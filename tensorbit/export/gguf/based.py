"""Write the file of `gguf_base` again, with our weights in the places that `locating.py` found."""

from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter, Keys, quant_shape_to_byte_shape

from tensorbit.artifacts import file_digest, read_json, stamp
from tensorbit.dtypes import decode, narrow
from tensorbit.errors import TensorbitError
from tensorbit.export.conversion import Conversion
from tensorbit.export.gguf import blocks
from tensorbit.export.gguf.modelfile import MODELFILE, modelfile
from tensorbit.export.gguf.output import announce, write_announced
from tensorbit.export.gguf.tags import describe_types, matrices_of
from tensorbit.export.staging import staged
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.layout import Layout
from tensorbit.formats.gguf.likeness import MAKER
from tensorbit.formats.store import Store
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.progress import size
from tensorbit.targets import GGUF

General = Keys.General
WRITTEN_ANEW = (General.ARCHITECTURE, General.ALIGNMENT, General.FILE_TYPE, General.QUANTIZATION_VERSION)
OWN_KEYS = ("GGUF.", "split.", General.QUANTIZED_BY, *WRITTEN_ANEW)  # the first are the reader's, and no file's


def export(store: Store, base: GgufFile, layout: Layout, folder: Path) -> list[str]:
    """Returns notes on what it could not keep."""
    files = {MODELFILE: modelfile(Vocabulary(store), GGUF.weights_file).encode()}
    filler = _Filler(store, base, layout)
    with staged(folder, files, last=MODELFILE) as staging:
        filler.write(staging / GGUF.weights_file)
    return filler.conversion.notes() + _copied_notes(base, layout)


class _Filler:
    def __init__(self, store: Store, base: GgufFile, layout: Layout) -> None:
        self.store = store
        self.base = base
        self.layout = layout
        self.conversion = Conversion(store, GGUF, tables=())
        self.types = {name: self._type_of(name) for name in base.entries}

    def _type_of(self, name: str) -> GGMLQuantizationType:
        """A tensor whose sources differ in their formats, as `keep_whole` can make them, stays in 16 bits."""
        storage = self.conversion.storage
        sources = self.layout.sources_of(name) if name in self.layout.origins else []
        formats = {storage[source].number_format if source in storage else None for source in sources}
        shared = formats.pop() if len(formats) == 1 else None
        return blocks.ggml_type(shared) if shared else self.base.tensors[name].ggml_type

    def write(self, file: Path) -> None:
        writer = GGUFWriter(None, self.base.architecture)
        _copy_metadata(self.base, writer)
        writer.add_quantized_by(MAKER)
        describe_types(writer, {name: (self.types[name], count) for name, (_, count) in matrices_of(self.base).items()})
        for name, kind in self.types.items():
            announce(writer, name, self.base.entries[name].shape, kind)
        write_announced(writer, file, map(self._tensor, self.types))

    def _tensor(self, name: str) -> np.ndarray:
        if name not in self.layout.origins:
            return self.base.read(name)
        data = np.empty(quant_shape_to_byte_shape(self.base.entries[name].matrix, self.types[name]), np.uint8)
        for source, (places, rows) in self.layout.pieces(name).items():
            data[places] = self._row_bytes(source, name)[rows]
        return data

    def _row_bytes(self, source: str, name: str) -> np.ndarray:
        if self.types[name] != self.base.tensors[name].ggml_type:
            return blocks.packed_matrix(self.conversion, source)
        entry = self.layout.entry(self.store, source)
        values = decode(entry.to_matrix(self.store.read(source)), entry.dtype)
        return narrow(values, self.base.entries[name].dtype).view(np.uint8)


def _copy_metadata(base: GgufFile, writer: GGUFWriter) -> None:
    for key, field in GGUFReader(base.paths[0]).fields.items():
        if key.startswith(OWN_KEYS):
            continue
        value = field.contents()
        if value != []:  # the writer takes no empty array
            item_type = field.types[-1] if isinstance(value, list) else None
            writer.add_key_value(key, value, field.types[0], item_type)


def _copied_notes(base: GgufFile, layout: Layout) -> list[str]:
    """The converter's tensors in fp32 are small, and no tool quantizes them."""
    copied = [name for name in matrices_of(base) if name not in layout.origins and base.entries[name].dtype != "fp32"]
    if not copied:
        return []
    return [
        f"{len(copied)} of the base's matrices, such as {copied[0]}, were not found among the source's layers. "
        f"They are copied in 16 bits, which takes {size(sum(map(base.stored_bytes, copied)))}."
    ]


def run_file(store: Store) -> Path | None:
    """For a container that was made with a base: its run's file, which cannot be written again without that base."""
    base_name = store.provenance.get("recipe", {}).get("gguf_base")
    if base_name is None:
        return None
    file = store.path.with_name(GGUF.weights_file)
    receipt = store.path.parent / "export/receipt.json"
    if not (file.is_file() and receipt.is_file() and _digest(file, tuple(stamp(file))) in str(read_json(receipt))):
        raise TensorbitError(
            f"{store.path} was made with gguf_base={base_name}, and its run's {GGUF.weights_file} is not beside it. "
            "Run that command again, and name the model in its results."
        )
    return file


@cache
def _digest(file: Path, _stamp: tuple[int, ...]) -> str:
    """An export asks for the run's file several times, and it is read again only if it has changed."""
    return file_digest(file)
