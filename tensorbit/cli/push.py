"""`tensorbit push` uploads a container and its model card to the Hub, with its GGUF export if it has one."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tensorbit.artifacts import user_cache
from tensorbit.cli.common import Parser, add_evaluation, add_force, path
from tensorbit.errors import TensorbitError, warn
from tensorbit.export.card import model_card
from tensorbit.export.exporters import exporter, made_for
from tensorbit.export.staging import card_and_licence_files
from tensorbit.formats.container import Container
from tensorbit.formats.opening import open_runnable
from tensorbit.hub import containers
from tensorbit.targets import GGUF, TENSORBIT


def push(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit push", description="Upload a container and its model card. Set HF_TOKEN first.")
    parser.add_argument("file", type=path)
    parser.add_argument("repo", help="OWNER/NAME, which is made if it does not exist")
    parser.add_argument("--public", action="store_true", help="let anyone see it")
    parser.add_argument("--gguf", action="store_true", help="add model.gguf and a Modelfile (default with target=gguf)")
    add_evaluation(parser)
    add_force(parser)
    options = parser.parse(arguments)
    name = containers.repository(options.repo).name
    store = _open_container(options.file)
    target = GGUF if options.gguf or made_for(store) == GGUF.name else TENSORBIT
    card = model_card(store, options.evaluation, target.name, name)
    files: dict[str, Path | bytes] = {containers.FILE: store.path, **card_and_licence_files(store, card)}
    with TemporaryDirectory(dir=user_cache()) as scratch:
        if target.is_export:  # written anew, so that it is sure to hold this container's weights
            for note in exporter(target.name).export(store, Path(scratch), {}):
                warn(note)
            files |= {output: Path(scratch, output) for output in target.outputs}
        public = containers.push(options.repo, files, options.public, options.force)
    print(f"hf://{name} is {'public' if public else 'private'}.")


def _open_container(file: Path) -> Container:
    if file.suffix.lower() == ".gguf":
        raise TensorbitError(f"Give the model.tbm that {file} was made from, with --gguf. Both are then uploaded.")
    store = open_runnable(file)
    if not isinstance(store, Container):
        raise TensorbitError(f"{file} is no packed container. Make one with `tensorbit merge`.")
    return store
