"""Records of how a model was made. A container carries them, and the job graph names its folders by them.

Their JSON is in users' files and in the digests of their results, so a field keeps its name and its form.
"""

import math

from tensorbit.number_formats import SOURCE_BITS
from tensorbit.records import Record
from tensorbit.targets import TENSORBIT

ADAPTER_FOLDER = "adapter"
MOST_ATTEMPTS = 3  # at a KL floor: one plan, and two corrections


class ListedFile(Record):
    """A file as the Hub lists it."""

    size: int
    etag: str  # its sha256, or the sha1 that git gives a small file
    revision: str | None = None

    @property
    def etag_is_sha256(self) -> bool:
        return len(self.etag) == 64


class ModelIdentity(Record):
    """A source model before its download. It is the same wherever the files lie."""

    name: str
    revision: str | None  # the commit on the Hub; None for a user's own folder
    files: dict[str, ListedFile]  # of an adapter: its base's, and its own under ADAPTER_FOLDER
    base: str | None = None  # of an adapter: the name of its base, with @ and its commit if it is on the Hub


class HashedFile(Record):
    size: int
    sha256: str


class Source(Record):
    """A source model after its download."""

    name: str
    revision: str | None
    files: dict[str, HashedFile]
    base: str | None = None
    notes: list[str] = []  # on how it was read

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for name, file in self.files.items() if name.endswith(".safetensors"))


class TextIdentity(Record):
    """A text, or a folder of images, by its content."""

    kind: str  # "text", "images", or "self" for the default text and what the model samples
    name: str | None = None
    etag: str | None = None
    chats: int | None = None  # the version of the chats that a model with a template samples
    broad: int | None = None  # the version of the passages that come with Tensorbit, if it has them
    # Of a data set on the Hub: one file has a size, and a split has files.
    address: str | None = None
    revision: str | None = None
    size: int | None = None
    files: dict[str, ListedFile] | None = None

    def has_content_of(self, other: "TextIdentity") -> bool:
        """Sampled texts never do, since each has its own seed."""
        return self.etag is not None and self.etag == other.etag


class PeerIdentity(Record):
    """Another tool's GGUF file, by its content, or a type that llama-quantize is to make."""

    name: str
    files: dict[str, ListedFile] = {}  # its parts
    repository: str | None = None  # for a file on the Hub
    revision: str | None = None
    quantizer: str | None = None  # for a type: the sha256 of the program


class WindowSettings(Record):
    """How windows of tokens are taken from a text."""

    text: TextIdentity
    count: int
    length: int
    seed: int = 0  # for a text that the model samples
    column: str = ""  # for a text that is read
    version: int = 1  # of the way in which windows are held out
    joined: TextIdentity | None = None  # a user's text, whose windows follow those of the default one


class WindowFacts(Record):
    """The windows that came out."""

    name: str
    digest: str | None  # of the text; None if the model sampled it
    samples: int
    tokens: int | None  # None for images
    windows_sha256: str


class Search(Record):
    """A query whose right passages are known. Each number is a row of the searches' own samples."""

    relevant: list[int]
    query: int | None = None  # for an embedding model, whose rivals are all the other passages
    rivals: list[int] = []  # for a reranker, whose samples each hold the query and one passage


class WindowsResult(Record):
    """windows.json"""

    record: WindowFacts
    warnings: list[str]
    labels: list[int] = []
    kinds: list[str] = []  # of each window of the default text
    searches: list[Search] = []  # their samples are the array "searches" of windows.part


class DistillSettings(Record):
    tokens: int
    rate: float
    devices: int
    seed: int


class Attempt(Record):
    """An earlier plan for the same KL floor."""

    estimated_kl: float  # from the measurements alone
    measured_kl: float  # on the held-out text


class Goal(Record):
    """What the plan must reach, and what it may choose for that. It has one of the first four."""

    max_bytes: int | None = None
    max_share: float | None = None  # of the source's size
    max_bits_per_weight: float | None = None
    max_kl: float | None = None
    free_bits: bool
    free_table_bits: bool
    free_pattern: bool  # whether it chooses which layers are pruned
    attempts: list[Attempt] = []

    def most_bytes(self, source_bytes: int, weight_count: int) -> int | None:
        if self.max_bits_per_weight:
            return int(self.max_bits_per_weight * weight_count / 8)
        return self.max_bytes if self.max_share is None else int(self.max_share * source_bytes)

    def correction(self) -> float:
        """By how much the estimate was off, in the attempt that came nearest to the floor."""
        if not self.attempts or not self.max_kl:
            return 1.0
        floor = self.max_kl
        nearest = min(self.attempts, key=lambda attempt: abs(math.log(attempt.measured_kl / floor)))
        return nearest.measured_kl / nearest.estimated_kl

    def __str__(self) -> str:
        """As a user writes it."""
        if self.max_bytes:
            return f"max_size={self.max_bytes / 1e6:g}MB"
        if self.max_bits_per_weight:
            return f"max_size={self.max_bits_per_weight:g}bpw"
        if self.max_share:
            return f"max_size={self.max_share:g}"
        return f"{'bits' if self.free_bits else 'keep_dense'}=auto max_kl={self.max_kl:g}"


class Compression(Record):
    """The settings that shaped a model's weights. One that had no effect is left out."""

    sparsity: str  # N:M, or "none"
    ignore: list[str]
    keep_dense: float
    method: str
    bits: int = SOURCE_BITS
    table_bits: int = SOURCE_BITS
    strategy: str | None = None
    damping: float = 0.0
    seed: int = 0
    rearrange: bool = False
    keep_whole: list[str] = []
    shards: int | list[int] = 1  # a count, for an even split, or the first block of each
    calibration: WindowSettings | None = None
    distill: DistillSettings | None = None
    goal: Goal | None = None  # which chooses the bits, or the layers to prune, in place of the settings above
    target: str = TENSORBIT.name
    gguf_base: str | None = None  # the name of the file whose other tensors the export copies


class Distillation(Record):
    text: WindowFacts
    curve: list[tuple[int, float | None]]  # tokens trained on, and the held-out loss then; None if it is not finite
    applied: bool  # False if training did harm, so that the model has its one-shot weights
    warnings: list[str]


class Provenance(Record):
    """What a run writes into a container. The original Tensorbit's files have none of it."""

    tensorbit: str  # its version
    source: Source
    recipe: Compression
    calibration: WindowFacts | None = None
    tied: list[str]  # tensors that only repeat another, and are left out
    towers: dict[str, int] = {}  # the weights of each part that text does not pass through
    distillation: Distillation | None = None


class LayerResult(Record):
    """What became of one linear layer of a block: a row of layers.json."""

    block: int
    layer: str  # its name inside the block
    tensors: list[str]
    weights: int
    pruned: bool
    bits: int | None = None
    error: float | None  # relative; None if it is unchanged
    note: str
    rearranged: bool = False  # its rows or columns, and its bias, no longer match the source's one for one
