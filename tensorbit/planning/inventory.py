"""What planning needs to know about a model. The check stage finds it from the config and the tensors' shapes."""

from tensorbit.encodings import Entry
from tensorbit.records import Record


class TensorShape(Record):
    dtype: str
    shape: tuple[int, ...]

    @property
    def entry(self) -> Entry:
        return Entry(self.shape, self.dtype)


class Matrix(Record):
    """Weights that get one form: a linear layer of a block, or the experts that share a tensor."""

    name: str  # of its first layer
    parameter: str  # its name in transformers, which may differ from the checkpoint's
    tensors: list[str]  # the checkpoint's, which hold its rows
    inputs: int
    weights: int
    transposed: bool

    @property
    def key(self) -> str:
        """The name under which it is measured."""
        return self.tensors[0]


class BaseFacts(Record):
    """How the file of `gguf_base` holds the source. A tensor that is not listed was not found there."""

    copies: dict[str, float]  # how many times each tensor's rows are in it
    groups: dict[str, str]  # the same name for tensors that it joins, and that must therefore share a format
    other_bytes: int  # of all that is copied from it


class Inventory(Record):
    """inventory.json"""

    model: str  # for messages
    tensors: dict[str, TensorShape]
    parameters: list[str]  # all of transformers' names
    matrices: list[Matrix]
    tables: list[str]  # the tensors of a text model's embedding and head
    ties: dict[str, str]  # tensors that the config ties to another, each with that one
    table_parameters: dict[str, str] = {}  # transformers' names for those, each with its tensor
    left_out: list[str] = []  # the tensors of a wrapper's towers, for a target that takes only its language model
    source_bytes: int = 0  # of the safetensors files
    carried_bytes: int = 0  # of all that the target's file holds besides tensors and settings
    base: BaseFacts | None = None

    @property
    def not_in_base(self) -> set[str]:
        """These must stay as they are, since the file will have the base's own."""
        if self.base is None:
            return set()
        return {name for name in self.tensors if self.base.copies.keys().isdisjoint(self.sharing_weights(name))}

    @property
    def weight_count(self) -> int:
        """Tensors that are tied count once, and a wrapper's towers do not count where the target leaves them out."""
        uncounted = {*self.ties, *self.left_out}
        return sum(tensor.entry.count for name, tensor in self.tensors.items() if name not in uncounted)

    def sharing_weights(self, name: str) -> list[str]:
        """The tensor, and all that are tied with it."""
        original = self.ties.get(name, name)
        return [original, *(copy for copy, its_original in self.ties.items() if its_original == original)]
