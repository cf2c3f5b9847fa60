"""`tensorbit push` uploads a container and its model card to the Hub."""

from tensorbit.cli.common import Parser, add_evaluation, add_force, path
from tensorbit.errors import TensorbitError
from tensorbit.export.card import model_card
from tensorbit.export.staging import card_and_licence_files
from tensorbit.formats.container import Container
from tensorbit.formats.opening import open_runnable
from tensorbit.hub import containers


def push(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit push", description="Upload a container and its model card. Set HF_TOKEN first.")
    parser.add_argument("file", type=path)
    parser.add_argument("repo", help="OWNER/NAME, which is made if it does not exist")
    parser.add_argument("--public", action="store_true", help="let anyone see it")
    add_evaluation(parser)
    add_force(parser)
    options = parser.parse(arguments)
    name = containers.repository(options.repo).name
    store = open_runnable(options.file)
    if not isinstance(store, Container):
        raise TensorbitError(f"{options.file} is no packed container. Make one with `tensorbit merge`.")
    documents = card_and_licence_files(store, model_card(store, options.evaluation, name))
    public = containers.push(options.repo, store.path, documents, options.public, options.force)
    print(f"hf://{name} is {'public' if public else 'private'}.")
