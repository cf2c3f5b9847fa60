"""`tensorbit merge` joins pruned parts, and `tensorbit export` writes a model in another tool's format."""

from argparse import Namespace

from tensorbit.cli.common import Parser, add_evaluation, add_force, add_side_files, path
from tensorbit.errors import warn
from tensorbit.export.exporters import MODULES, exporter
from tensorbit.export.staging import card_and_licence_files
from tensorbit.export.tb01 import export_tb01
from tensorbit.formats.merge import Joined
from tensorbit.formats.opening import attach_side_files, open_runnable, open_store
from tensorbit.formats.overwriting import require_apart, require_replaceable
from tensorbit.formats.store import Store
from tensorbit.progress import size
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
    parser = Parser(prog="tensorbit export", description="Write a compressed model in another tool's format.")
    parser.add_argument("file", type=path)
    parser.add_argument("--format", choices=sorted({*MODULES, *TARGETS, TB01}), type=str.lower, default="hf")
    parser.add_argument(
        "--output", type=path, required=True, help="a new folder; a file for tb01 and tensorbit; either for gguf"
    )
    add_evaluation(parser)
    add_side_files(parser)
    add_force(parser)
    options = parser.parse(arguments)
    store = open_runnable(options.file, options.config, options.tokenizer)
    require_apart(options.output, [store, options.config, options.tokenizer])
    for note in _write_export(store, options):
        warn(note)
    print(options.output)


def _write_export(store: Store, options: Namespace) -> list[str]:
    """Returns notes on what the format could not keep."""
    output = options.output
    if options.format == TB01:
        export_tb01(store, output, options.force)
        return []
    if options.format == TENSORBIT.name:
        file = output / "model.tbm" if output.is_dir() else output
        require_apart(file, [store])
        require_replaceable(file, store, options.force)
        Joined([store]).write(file)
        return []
    module = exporter(options.format)
    if options.format == GGUF.name and output.suffix.lower() == ".gguf":
        return module.export_file(store, output, options.force)

    from tensorbit.export.card import model_card

    module.check(store)
    card = model_card(store, options.evaluation, options.format)
    return module.export(store, output, card_and_licence_files(store, card))
