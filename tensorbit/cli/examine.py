"""`tensorbit verify`, `inspect` and `diff`."""

import json
from dataclasses import asdict
from typing import Any

from tensorbit.cli.common import Parser, json_on_failure, path
from tensorbit.errors import warn
from tensorbit.formats.diff import Difference, compare
from tensorbit.formats.opening import open_store
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.progress import printable, size


def _parser(name: str, description: str, *files: str) -> Parser:
    parser = Parser(prog=f"tensorbit {name}", description=description)
    for file in files:
        parser.add_argument(file, type=path, help="a .tbm, .tb or .safetensors file, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _overview(store: Store) -> dict[str, Any]:
    pruned = [entry for entry in store.entries.values() if entry.pattern]
    for note in store.notes:
        warn(note)
    return {
        "ok": True,
        "path": str(store.path),
        "format": store.format,
        "tensor_count": len(store.entries),
        "pruned_count": len(pruned),
        "patterns": sorted({str(entry.pattern) for entry in pruned}),
        "quantized_count": sum(bool(entry.bits) for entry in store.entries.values()),
        "bits": sorted({entry.bits for entry in store.entries.values() if entry.bits}),
        "weights": sum(entry.count for entry in store.entries.values()),
        "bytes": sum(map(store.stored_bytes, store.entries)),
        "notes": store.notes,
    }


def _headline(facts: dict[str, Any]) -> str:
    pruned = f"{facts['pruned_count']} of them {' or '.join(facts['patterns']) or 'pruned'}"
    if facts["bits"]:
        pruned += f", {facts['quantized_count']} in {' or '.join(map(str, facts['bits']))} bits"
    return f"{facts['path']} ({facts['format']}): {facts['tensor_count']} tensors, {pruned}, {size(facts['bytes'])}"


def verify(arguments: list[str]) -> None:
    options = _parser("verify", "Check hashes, the N:M pattern and that values are finite.", "file").parse(arguments)
    with json_on_failure(options.json):
        store = open_store(options.file)
        verify_store(store)
    facts = _overview(store)
    print(json.dumps(facts) if options.json else f"OK {_headline(facts)}")


def inspect(arguments: list[str]) -> None:
    options = _parser("inspect", "Show tensors, sparsity, sizes and provenance.", "file").parse(arguments)
    with json_on_failure(options.json):
        store = open_store(options.file)
    tensors: list[dict[str, Any]] = [
        {"name": name, "shape": list(entry.shape), "dtype": entry.dtype}
        | {"sparsity": str(entry.pattern or "dense"), "bits": entry.bits, "bytes": store.stored_bytes(name)}
        for name, entry in store.entries.items()
    ]
    facts = {**_overview(store), "tensors": tensors, "files": list(store.files), "provenance": store.provenance}
    if options.json:
        print(json.dumps(facts))
        return
    width = max(map(len, store.entries), default=0)
    for row in tensors:
        shape = " x ".join(map(str, row["shape"]))
        kind = f"int{row['bits']}" if row["bits"] else row["dtype"]
        print(f"{row['name']:{width}}  {shape:>16}  {kind:5}  {row['sparsity']:>5}  {size(row['bytes']):>9}")
    print(f"\n{_headline(facts)}\nfiles: {', '.join(store.files) or 'none'}")
    print(f"provenance: {json.dumps(store.provenance, indent=2)}")


def diff(arguments: list[str]) -> int:
    parser = _parser("diff", "Exit 0 for the same values, 1 for different ones, 2 for trouble.", "a", "b")
    parser.add_argument("--atol", type=float, default=1e-4, help="the largest difference to pass (default: 1e-4)")
    options = parser.parse(arguments)
    if not options.atol >= 0:
        parser.error("--atol must be 0 or more")
    results = []
    with json_on_failure(options.json):
        a, b = open_store(options.a), open_store(options.b)
        for store in (a, b):
            store.check_bytes()
        for result in compare(a, b, options.atol):
            results.append(result)
            if not options.json and (line := _describe(result)):
                print(printable(f"{result.name}: {line}"))
    differing = sum(not result.same for result in results)
    if options.json:
        print(
            json.dumps({"ok": True, "same": not differing, "atol": options.atol, "tensors": list(map(asdict, results))})
        )
    else:
        print(f"{differing} of {len(results)} tensors differ by more than {options.atol:g}.")
    return int(differing > 0)


def _describe(result: Difference) -> str:
    if result.missing_from:
        return f"missing from {result.missing_from}"
    parts = [
        f"{kind} {a} against {b}" for kind, (a, b) in (("shape", result.shapes), ("dtype", result.dtypes)) if a != b
    ]
    if result.differing:
        nan = f" ({result.not_a_number} NaN)" if result.not_a_number else ""
        parts.append(f"{result.differing} values differ{nan}, first at {result.first_index}")
        parts.append(f"largest error {result.largest_error:.3g}, masks agree on {result.mask_agreement:.2%}")
    return ", ".join(parts)
