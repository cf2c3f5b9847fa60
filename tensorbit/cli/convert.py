"""`tensorbit merge` joins pruned parts, and `tensorbit export` writes a model in another tool's format."""

from pathlib import Path

from tensorbit.cli.common import Parser, add_evaluation, add_force, add_side_files, path
from tensorbit.errors import TensorbitError, warn
from tensorbit.export.card import Published, documents
from tensorbit.export.exporters import MODULES, exporter, made_for
from tensorbit.export.publishing import Judged, open_models, with_names, write_models
from tensorbit.export.staging import staged
from tensorbit.export.tb01 import export_tb01
from tensorbit.formats.checkpoint import CARD
from tensorbit.formats.container import Container
from tensorbit.formats.merge import Joined
from tensorbit.formats.opening import attach_side_files, open_store
from tensorbit.formats.overwriting import require_apart, require_replaceable
from tensorbit.progress import printable, size
from tensorbit.targets import GGUF, TARGETS, TENSORBIT

TB01 = "tb01"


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
    parser = Parser(prog="tensorbit export", description="Write compressed models in another tool's format.")
    parser.add_argument("files", type=path, nargs="+", metavar="FILE", help="a model, several, or a sweep's folder")
    formats = sorted({*MODULES, *TARGETS, TB01})
    parser.add_argument("--format", choices=formats, type=str.lower, help="default: hf, or a sweep's own target")
    parser.add_argument(
        "--output", type=path, required=True, help="a new folder; a file for tb01 and tensorbit; either for gguf"
    )
    add_evaluation(parser)
    add_side_files(parser)
    add_force(parser)
    options = parser.parse(arguments)
    models = open_models(options.files, options.evaluation, options.config, options.tokenizer)
    require_apart(options.output, [*(model.store for model in models), options.config, options.tokenizer])
    if len(models) == 1:
        notes = _export_one(models[0], options.format or "hf", options.output, options.force)
    else:
        notes = _export_several(models, options.format or made_for(models[0].store), options.output)
    for note in notes:
        warn(note)
    print(printable(str(options.output)))


def _export_one(model: Judged, export_format: str, output: Path, force: bool) -> list[str]:
    """Returns notes on what the format could not keep."""
    store = model.store
    if export_format == TB01:
        export_tb01(store, output, force)
        return []
    if export_format == TENSORBIT.name:
        file = output / "model.tbm" if output.is_dir() else output
        require_apart(file, [store])
        require_replaceable(file, store, force)
        Joined([store]).write(file)
        return []
    module = exporter(export_format)
    if export_format == GGUF.name and output.suffix.lower() == ".gguf":
        return module.export_file(store, output, force)
    module.check(store)
    name = GGUF.weights_file if export_format == GGUF.name else "."
    return module.export(store, output, documents([Published(*model, name)], export_format))


def _export_several(models: list[Judged], export_format: str, folder: Path) -> list[str]:
    if export_format == TB01 or folder.suffix.lower() in (".gguf", ".tbm"):
        raise TensorbitError(f"One file cannot hold {len(models)} models. Name a folder, or export each by itself.")
    if export_format == TENSORBIT.name and not all(isinstance(model.store, Container) for model in models):
        raise TensorbitError("Only packed containers are exported together. Make each with `tensorbit merge`.")
    published = with_names(models, export_format)
    with staged(folder, documents(published, export_format), last=CARD) as staging:
        return write_models(published, export_format, staging)
