"""`tensorbit push` uploads a model or a whole sweep to the Hub, with one model card."""

from pathlib import Path

from tensorbit.artifacts import user_cache
from tensorbit.cli.common import Parser, add_evaluation, add_force, path
from tensorbit.errors import TensorbitError, warn
from tensorbit.export.card import TAG, Published, documents
from tensorbit.export.exporters import made_for
from tensorbit.export.inherited import card_header
from tensorbit.export.publishing import Judged, open_models, with_names, write_models
from tensorbit.export.staging import scratch_folder
from tensorbit.formats.container import Container
from tensorbit.hub import containers
from tensorbit.targets import GGUF, TENSORBIT


def push(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit push", description="Upload models and their card. Set HF_TOKEN first.")
    parser.add_argument("files", type=path, nargs="+", metavar="FILE", help="a model.tbm, several, or a sweep's folder")
    parser.add_argument("repo", help="OWNER/NAME, which is made if it does not exist")
    parser.add_argument("--public", action="store_true", help="let anyone see it")
    parser.add_argument("--gguf", action="store_true", help="upload GGUF files (default with target=gguf)")
    add_evaluation(parser)
    add_force(parser)
    options = parser.parse(arguments)
    name = containers.repository(options.repo).name
    models = _open_containers(options.files, options.evaluation)
    container = containers.FILE if len(models) == 1 else None
    with scratch_folder(user_cache() / "tensorbit") as scratch:
        files: dict[str, Path | bytes] = {container: models[0].store.path} if container else {}
        if options.gguf or made_for(models[0].store) == GGUF.name:
            published = with_names(models, GGUF.name)
            files |= documents(published, GGUF.name, name, container)
            for note in write_models(published, GGUF.name, scratch):  # anew, so they are sure to hold these weights
                warn(note)
            files |= {file.name: file for file in scratch.glob("[!.]*")}
        else:
            published = [Published(*models[0], container)] if container else with_names(models, TENSORBIT.name)
            files |= documents(published, TENSORBIT.name, name)
            files |= {model.name: model.store.path for model in published}
        public = containers.push(options.repo, files, options.public, options.force, _is_our_card)
    print(f"hf://{name} is {'public' if public else 'private'}.")
    for model in published:
        print(f"  {model.name}" + (f"  llama-cli -hf {name}:{model.tag}" if model.tag else ""))


def _open_containers(files: list[Path], evaluation: Path | None) -> list[Judged]:
    models = open_models(files, evaluation)
    for model in models:
        if not isinstance(model.store, Container):
            raise TensorbitError(f"{model.store.path} is no packed container. Make one with `tensorbit merge`.")
    return models


def _is_our_card(card: bytes) -> bool:
    return TAG in str(card_header(card).get("tags"))
