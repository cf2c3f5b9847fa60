"""A GGUF file's weights under the names and in the order of the model that it was made from.

The `gguf` package knows the names. Whether llama.cpp's converter transposed the matrices, interleaved the queries' rows
or added 1 to the norms shows against the source, so no architecture needs code here.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

from tensorbit.dtypes import decode, to_torch
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats.blueprint import blueprint_of
from tensorbit.formats.gguf.file import GgufFile, GgufWeights
from tensorbit.formats.llama import HEAD as SOURCE_HEAD
from tensorbit.formats.llama import MAX_BLOCKS
from tensorbit.formats.store import Store

EXPERT = re.compile(r"(?<=experts)\.(\d+)")  # llama.cpp stacks them into one tensor
HEAD = "output.weight"
ROPE_TABLES = ("rope_freqs", "rope_factors")  # which transformers computes from the config
SAMPLED_ROWS = 64
SAME = 1e-5  # a `distance` that storing in 16 bits explains


class Place(NamedTuple):
    """Where one of the source's tensors lies in the file, and how it is arranged there."""

    name: str
    expert: int | None = None
    transposed: bool = False
    head_width: int = 0  # if each head's two halves of rows are interleaved, as llama.cpp's usual RoPE wants them
    plus_one: bool = False  # of a norm that adds 1 to its weight in transformers


class GgufModel(GgufWeights):
    """A quantized tensor reads as fp32, or in fp16 if it is `compact`."""

    def __init__(self, file: GgufFile, source: Store, compact: bool = False) -> None:
        super().__init__(file, source)
        self.blueprint = blueprint_of(source)
        self.places = self._named_places()
        self._find_transposed()
        self._require_shapes()
        self._find_interleaved()
        self._find_plus_one()
        matched = {place.name for place in self.places.values()}
        others = [name for name in file.entries if name not in matched and not name.startswith(ROPE_TABLES)]
        # These are none of the source's, and keep their names. A head is one that the source ties to its embedding.
        self.unmatched = [name for name in others if name != HEAD]
        source_head = self.blueprint.head if self.blueprint else SOURCE_HEAD
        self.places |= {source_head if name == HEAD else name: Place(name) for name in others}
        self.entries = {name: source.entries[name] for name in self._towers()}
        for name, place in self.places.items():
            stored = file.entries[place.name]
            self.entries[name] = Entry(self._shape(place), "fp16" if compact and stored.ggml_type else stored.dtype)

    def another_model(self, cause: str) -> TensorbitError:
        return TensorbitError(f"{self.path} is a file of another model: {cause}.")

    def _towers(self) -> set[str]:
        """A wrapper's tensors that text does not pass through. The file lacks them, so they stay the source's."""
        if self.blueprint is None or not self.blueprint.is_wrapped:
            return set()
        return self.source.entries.keys() - self.blueprint.tensors().keys()

    def _named_places(self) -> dict[str, Place]:
        name_in_file = _name_map(self.file)
        places = {}
        for name in sorted(self.source.entries.keys() - self._towers()):
            plain_name = self.blueprint.plain_name(name) if self.blueprint and self.blueprint.is_wrapped else name
            expert = EXPERT.search(name)
            places[name] = Place(name_in_file(EXPERT.sub("", plain_name)), int(expert[1]) if expert else None)
        return {name: place for name, place in places.items() if place.name in self.file.entries}

    def _shape(self, place: Place) -> tuple[int, ...]:
        shape = self.file.entries[place.name].shape
        if place.expert is not None and place.expert < shape[0]:
            return shape[1:]
        return shape[::-1] if place.transposed else shape

    def _fits(self, places: dict[str, Place]) -> bool:
        return all(self._shape(place) == self.source.entries[name].shape for name, place in places.items())

    def _find_transposed(self) -> None:
        """GPT-2's layers are [inputs, outputs] in transformers."""
        in_blocks = {name: place for name, place in self.places.items() if place.name.startswith("blk.")}
        transposed = {name: place._replace(transposed=True) for name, place in in_blocks.items()}
        if not self._fits(in_blocks) and self._fits(transposed):
            self.places |= transposed

    def _require_shapes(self) -> None:
        for name, place in self.places.items():
            if not self._fits({name: place}):
                found = list(self._shape(place))
                expected = list(self.source.entries[name].shape)
                raise self.another_model(f"its {place.name} has the shape {found}, and the source's {expected}")

    def _find_interleaved(self) -> None:
        interleaved = {}
        for name, place in self.places.items():
            if head_width := self._rotated_width(place.name, self._shape(place)[0]):
                interleaved[name] = place._replace(head_width=head_width)
        gains = [self.distance(name) - self.distance(name, place) for name, place in interleaved.items()]
        if np.nansum(np.sign(gains)) > 0:
            self.places |= interleaved

    def _find_plus_one(self) -> None:
        """Factors may be folded into some norms, so one that is the source's plus 1 speaks for the others."""
        norms = [name for name, place in self.places.items() if place.name.endswith("norm.weight")]
        changed = {name: self.places[name]._replace(plus_one=True) for name in norms if self.distance(name) > SAME}
        if any(self.distance(name, place) <= SAME for name, place in changed.items()):
            self.places |= changed

    def _rotated_width(self, name: str, rows: int) -> int:
        """The width of a head, for a tensor of queries or keys. Otherwise 0."""
        key = f"{self.file.architecture}.attention.head_count"
        heads = self.file.setting(key, int, 0) if re.search(r"\.attn_[qk]\.", name) else 0
        if ".attn_k." in name:
            heads = self.file.setting(f"{key}_kv", int, heads)
        return rows // heads if heads > 0 and rows % (2 * heads) == 0 else 0

    def samples(self, name: str, place: Place | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Some rows from the middle of a matrix, or a whole vector, in fp32: the file's, and the source's."""
        place = place or self.places[name]
        entry = self.source.entries[name]
        start, stop = 0, entry.shape[0]
        if len(entry.shape) > 1:
            start = max(0, stop - SAMPLED_ROWS) // 2
            stop = min(stop, start + SAMPLED_ROWS)
        found = decode(self._rows(place, start, stop), self.file.entries[place.name].dtype)
        return found, decode(self.source.rows(name, start, stop), entry.dtype)

    def distance(self, name: str, place: Place | None = None) -> float:
        return distance(*self.samples(name, place))

    def _rows(self, place: Place, start: int, stop: int) -> np.ndarray:
        """In the type in which the file gives them."""
        if place.expert is not None:
            return self.file.rows(place.name, place.expert, place.expert + 1)[0, start:stop]
        if place.transposed:
            return np.ascontiguousarray(self.file.read(place.name).T[start:stop])
        if place.plus_one:  # the converter writes every norm in fp32
            return self.file.rows(place.name, start, stop) - 1
        if not place.head_width:
            return self.file.rows(place.name, start, stop)
        width = place.head_width
        first = start - start % width
        heads = self.file.rows(place.name, first, stop + -stop % width)
        pairs = heads.reshape(-1, width // 2, 2, *heads.shape[1:])
        return pairs.swapaxes(1, 2).reshape(heads.shape)[start - first : stop - first]

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self.places:
            return self.source.rows(name, start, stop)
        place = self.places[name]
        values = self._rows(place, start, stop)
        if self.entries[name].dtype == self.file.entries[place.name].dtype:
            return values
        return to_torch(values, "fp32").half().numpy()  # which is far quicker than numpy's own

    def read(self, name: str) -> np.ndarray:
        return self.rows(name, 0, self.entries[name].shape[0]) if name in self.places else self.source.read(name)

    def block_size(self, name: str) -> int:
        return self.file.tensors[self.places[name].name].block_size


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """The squared error, as a share of the expected values' energy. It is about 2 for unrelated weights."""
    with np.errstate(all="ignore"):
        error = np.square(found - expected, dtype=np.float64).sum()
    return float(error / max(np.square(expected, dtype=np.float64).sum(), 1e-60))


def _name_map(file: GgufFile) -> Callable[[str], str]:
    """Gives llama.cpp's name for one of transformers', or an empty one."""
    kind = next((kind for kind, name in MODEL_ARCH_NAMES.items() if name == file.architecture), None)
    blocks = file.setting(f"{file.architecture}.block_count", int, 0)
    if kind is None or not 0 < blocks <= MAX_BLOCKS:
        raise TensorbitError(
            f"{file.path} holds no language model that the gguf package knows: "
            f"its architecture is {file.architecture[:40]!r}, with {blocks} blocks."
        )
    names = get_tensor_name_map(kind, blocks)

    def name_in_file(name: str) -> str:
        # A checkpoint that was saved without its head lacks the first part of each name.
        spellings = [name, f"model.{name}", f"transformer.{name}"]
        found = (names.get_name(spelling, try_suffixes=(".weight", ".bias")) for spelling in spellings)
        return next(filter(None, found), "")

    return name_in_file
