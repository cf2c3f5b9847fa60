"""`tensorbit merge` joins pruned parts, and `tensorbit export` writes a model in another tool's format."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from tensorbit.cli.common import Parser, add_evaluation, add_force, add_side_files, path
from tensorbit.errors import TensorbitError, warn
from tensorbit.export.hf import export_hf
from tensorbit.export.tb01 import export_tb01
from tensorbit.formats.merge import Joined
from tensorbit.formats.opening import attach_side_files, open_runnable, open_store
from tensorbit.formats.overwriting import require_apart, require_replaceable
from tensorbit.formats.store import Store
from tensorbit.progress import size


def merge(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit merge", description="Join pruned parts into one packed container.")
    parser.add_argument("--input", type=path, nargs="+", action="extend", required=True, metavar="DIR")
    parser.add_argument("--output", type=path, required=True, metavar="FILE")
    parser.add_argument("--architecture", help="of parts that carry no config.json")
    add_side_files(parser)
    add_force(parser)
    options = parser.parse(arguments)
    model = Joined([open_store(part) for part in options.input])
    if options.architecture and "config.json" not in model.files:
        model.provenance["original"] = {**model.provenance.get("original", {}), "architecture": options.architecture}
    attach_side_files(model, options.config, options.tokenizer)
    for part in model.parts:
        for note in part.notes:
            warn(note)
    only_folder_named = options.output.is_dir()
    output = options.output / "model.tbm" if only_folder_named else options.output
    require_apart(output, [*model.parts, options.config, options.tokenizer])
    if only_folder_named:
        require_replaceable(output, model, options.force)
    model.write(output)
    print(f"{output}: {len(model.entries)} tensors, {size(output.stat().st_size)}")


def export(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit export", description="Write a pruned model in another tool's format.")
    parser.add_argument("file", type=path)
    parser.add_argument("--format", choices=("hf", "onnx", "tb01"), type=str.lower, default="hf")
    parser.add_argument("--output", type=path, required=True, help="a folder for hf and onnx, a file for tb01")
    add_evaluation(parser)
    add_side_files(parser)
    add_force(parser)
    options = parser.parse(arguments)
    store = open_runnable(options.file, options.config, options.tokenizer)
    if options.format == "tb01":
        require_apart(options.output, [options.config, options.tokenizer])
        export_tb01(store, options.output, options.force)
    else:
        from tensorbit.export.card import model_card

        write_folder = export_hf if options.format == "hf" else _onnx_writer()
        write_folder(store, options.output, model_card(store, options.evaluation))
    print(options.output)


def _onnx_writer() -> Callable[[Store, Path, str], None]:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise TensorbitError("--format onnx needs the `onnx` extra. Install tensorbit[onnx].")
    from tensorbit.export.onnx import export_onnx

    return export_onnx
