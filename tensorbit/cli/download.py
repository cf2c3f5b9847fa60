"""`tensorbit download`, with the flags of the original download script."""

import os
from pathlib import Path

from tensorbit import hub
from tensorbit.artifacts import holding, wait_for_lock
from tensorbit.cli.common import Parser, path
from tensorbit.progress import size
from tensorbit.recipe import Recipe


def download(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit download", description="Fetch a model's weights, config and tokenizer.")
    parser.add_argument("--repo", required=True, help="a Hub id")
    parser.add_argument("--revision", default=Recipe.revision)
    parser.add_argument("--output", type=path, help="a folder (default: models/NAME)")
    parser.add_argument("--token", help="prefer HF_TOKEN, which other users cannot see in the process list")
    parser.add_argument("--list-only", action="store_true", help="list the files, and fetch nothing")
    parser.add_argument("--dry-run", action="store_true", help="say what would be fetched, and where")
    options = parser.parse(arguments)
    if options.token:
        os.environ["HF_TOKEN"] = options.token
    pinned = hub.pin_model(options.repo, options.revision)
    folder = options.output or Path("models", options.repo.rpartition("/")[2])
    files = pinned.files | pinned.licence_files
    for name, listed in files.items():
        print(f"{size(listed.size):>10}  {name}")
    if options.dry_run:
        missing = sum(listed.size for name, listed in files.items() if not hub.is_whole(folder / name, listed))
        print(f"Would fetch {size(missing)} into {folder}.")
    elif not options.list_only:
        with holding(wait_for_lock(folder / ".lock")):
            pinned.repository.fetch_all(files, folder)
        print(f"{folder} holds {options.repo} at {pinned.revision}.")
