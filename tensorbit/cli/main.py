"""The `tensorbit` command. A subcommand's module is imported only when it runs."""

import importlib
import sys
from collections.abc import Sequence

import tensorbit
from tensorbit.cli.common import guarded
from tensorbit.errors import say, suggest

# name: module, purpose
COMMANDS = {
    "run": ("workflow", "run the workflow in this folder; takes Snakemake's flags"),
    "clean": ("workflow", "free the intermediate files of finished runs"),
    "doctor": ("doctor", "say which back end will be used, and why"),
    "download": ("download", "fetch a model's weights, config and tokenizer"),
    "merge": ("convert", "join pruned parts into one model.tbm"),
    "export": ("convert", "write a Hugging Face folder, or the original container"),
    "serve": ("serve", "serve a model through OpenAI's API"),
    "push": ("push", "upload a container and its model card to the Hub"),
    "eval": ("judge", "say whether a compressed model still works, against its source"),
    "verify": ("examine", "check a container's hashes, pattern and values"),
    "inspect": ("examine", "show a container's tensors, sparsity, sizes and provenance"),
    "diff": ("examine", "compare two models tensor by tensor"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: tensorbit COMMAND [--help] ...\n")
        print("\n".join(f"  {key:10}{purpose}" for key, (_, purpose) in COMMANDS.items()))
        return 0
    if name == "--version":
        print(f"tensorbit {tensorbit.__version__}")
        return 0
    if name not in COMMANDS:
        say(f"error: unknown command {name!r}. {suggest(name, COMMANDS)}")
        return 2
    command = getattr(importlib.import_module(f"tensorbit.cli.{COMMANDS[name][0]}"), name)
    return guarded(lambda: command(rest), trouble=2 if name == "diff" else 1)
