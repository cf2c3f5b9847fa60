"""`tensorbit verify`, `inspect` and `diff` look into a model's files, without running it."""

import json
from typing import NamedTuple, Self

from tensorbit.cli.common import Parser, json_on_failure, print_json
from tensorbit.errors import warn
from tensorbit.formats.diff import Difference, compare
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.model import GgufModel
from tensorbit.formats.opening import open_store
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.progress import printable, size
from tensorbit.report.weights import Weights
from tensorbit.runtime.model import locate


class Overview(NamedTuple):
    """A model's totals. `--json` prints them under these names."""

    path: str
    format: str
    tensor_count: int
    pruned_count: int
    patterns: list[str]
    quantized_count: int
    bits: list[int]
    weights: int
    bytes: int
    notes: list[str]

    @classmethod
    def of(cls, store: Store) -> Self:
        entries = store.entries.values()
        patterns = [str(entry.pattern) for entry in entries if entry.pattern]
        widths = [entry.bits for entry in entries if entry.bits]
        return cls(
            path=str(store.path),
            format=store.format,
            tensor_count=len(entries),
            pruned_count=len(patterns),
            patterns=sorted(set(patterns)),
            quantized_count=len(widths),
            bits=sorted(set(widths)),
            weights=sum(entry.count for entry in entries),
            bytes=sum(map(store.stored_bytes, store.entries)),
            notes=store.notes,
        )

    def line(self) -> str:
        patterns = " or ".join(self.patterns) or "sparse"
        parts = [f"{self.tensor_count} tensors"]
        if self.format != "gguf":  # which does not say what is pruned
            parts.append(f"{self.pruned_count} of them {patterns}")
        if self.bits:
            parts.append(f"{self.quantized_count} in {' or '.join(map(str, self.bits))} bits")
        parts.append(size(self.bytes))
        return f"{self.path} ({self.format}): {', '.join(parts)}"


class TensorRow(NamedTuple):
    """One tensor, as `inspect` lists it. `--json` prints it under these names."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    sparsity: str
    bits: int | None
    bytes: int
    number_format: str | None

    @classmethod
    def of(cls, store: Store, name: str) -> Self:
        entry = store.entries[name]
        return cls(
            name=name,
            shape=entry.shape,
            dtype=entry.dtype,
            sparsity=str(entry.pattern or "dense"),
            bits=entry.bits,
            bytes=store.stored_bytes(name),
            number_format=entry.number_format.name if entry.number_format else entry.ggml_type,
        )

    def line(self, name_width: int) -> str:
        shape = " x ".join(map(str, self.shape))
        stored_as = self.number_format or self.dtype
        return f"{self.name:{name_width}}  {shape:>16}  {stored_as:7}  {self.sparsity:>5}  {size(self.bytes):>9}"


def _parser(name: str, description: str, *files: str) -> Parser:
    parser = Parser(prog=f"tensorbit {name}", description=description)
    for file in files:
        parser.add_argument(file, help="a .tbm, .tb, .gguf or .safetensors file, a folder, or hf://OWNER/NAME/FILE")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def verify(arguments: list[str]) -> None:
    options = _parser("verify", "Check hashes, the N:M pattern and that values are finite.", "file").parse(arguments)
    with json_on_failure(options.json):
        store = open_store(locate(options.file))
        verify_store(store)
    if isinstance(store, GgufFile):
        store.notes.append("GGUF has no checksums. Its layout is sound and its values are finite.")
    for note in store.notes:
        warn(note)
    overview = Overview.of(store)
    if options.json:
        print_json(overview._asdict())
    else:
        print(f"OK {overview.line()}")


def inspect(arguments: list[str]) -> None:
    options = _parser("inspect", "Show tensors, sparsity, sizes and provenance.", "file").parse(arguments)
    with json_on_failure(options.json):
        store = open_store(locate(options.file))
    for note in store.notes:
        warn(note)
    overview = Overview.of(store)
    rows = [TensorRow.of(store, name) for name in store.entries]
    if options.json:
        tensors = [row._asdict() for row in rows]
        print_json(
            overview._asdict() | {"tensors": tensors, "files": list(store.files), "provenance": store.provenance}
        )
        return
    name_width = max(map(len, store.entries), default=0)
    for row in rows:
        print(row.line(name_width))
    print(f"\n{overview.line()}")
    print(f"weights: {Weights.of(store.entries.values())}")
    print(f"files: {', '.join(store.files) or 'none'}")
    print(f"{'metadata' if isinstance(store, GgufFile) else 'provenance'}: {json.dumps(store.provenance, indent=2)}")


def diff(arguments: list[str]) -> int:
    parser = _parser("diff", "Exit 0 for the same values, 1 for different ones, 2 for trouble.", "a", "b")
    parser.add_argument("--atol", type=float, default=1e-4, help="the largest difference to pass (default: 1e-4)")
    options = parser.parse(arguments)
    if not options.atol >= 0:  # NaN is refused too
        parser.error("--atol must be 0 or more")
    differences = []
    with json_on_failure(options.json):
        first, second = _named_alike(open_store(locate(options.a)), open_store(locate(options.b)))
        first.check_bytes()
        second.check_bytes()
        for difference in compare(first, second, options.atol):
            differences.append(difference)
            description = _describe(difference)
            if description and not options.json:
                print(printable(f"{difference.name}: {description}"))
    differing = sum(not difference.same for difference in differences)
    if options.json:
        print_json({"same": not differing, "atol": options.atol, "tensors": differences})
    else:
        print(f"{differing} of {len(differences)} tensors differ by more than {options.atol:g}.")
    return 1 if differing else 0


def _named_alike(first: Store, second: Store) -> tuple[Store, Store]:
    """Beside any other model, a GGUF file's tensors take that one's names and order of rows."""
    if isinstance(first, GgufFile) == isinstance(second, GgufFile):
        return first, second
    if isinstance(first, GgufFile):
        return GgufModel(first, second), second
    assert isinstance(second, GgufFile)
    return first, GgufModel(second, first)


def _describe(difference: Difference) -> str:
    """It is empty for a tensor that is the same in both files."""
    if difference.missing_from:
        return f"missing from {difference.missing_from}"
    parts = []
    for label, (first, second) in (("shape", difference.shapes), ("dtype", difference.dtypes)):
        if first != second:
            parts.append(f"{label} {first} against {second}")
    if difference.differing:
        nan = f" ({difference.not_a_number} NaN)" if difference.not_a_number else ""
        parts.append(f"{difference.differing} values differ{nan}, first at {difference.first_index}")
        parts.append(f"largest error {difference.largest_error:.3g}, masks agree on {difference.mask_agreement:.2%}")
    return ", ".join(parts)
