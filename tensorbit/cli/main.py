"""The `tensorbit` command. A subcommand's module is imported only when it runs."""

import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import tensorbit
from tensorbit.cli.common import guarded
from tensorbit.errors import BAD_INPUT, say, suggest


class Command(NamedTuple):
    module: str  # in tensorbit.cli
    purpose: str
    function: str = ""  # in that module, if it does not have the command's name


COMMANDS = {
    "run": Command("workflow", "compress a model: to a size, to a quality, or by a recipe"),
    "list": Command("results", "show past runs, with their sizes and verdicts", "list_runs"),
    "clean": Command("results", "free intermediate files, or remove a run"),
    "doctor": Command("doctor", "say which back end will be used, and why"),
    "download": Command("download", "fetch a model's weights, config and tokenizer"),
    "merge": Command("convert", "join pruned parts into one model.tbm"),
    "export": Command("convert", "write a GGUF file, a Hugging Face folder, or another tool's format"),
    "serve": Command("serve", "serve a model through OpenAI's API"),
    "push": Command("push", "upload a container and its model card to the Hub"),
    "eval": Command("judge", "say whether a compressed model still works, against its source"),
    "verify": Command("examine", "check a container's hashes, pattern and values"),
    "inspect": Command("examine", "show a container's tensors, sparsity, sizes and provenance"),
    "diff": Command("examine", "compare two models tensor by tensor"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print("usage: tensorbit COMMAND [--help] ...\n")
        for key, command in COMMANDS.items():
            print(f"  {key:10}{command.purpose}")
        return 0
    if name == "--version":
        print(f"tensorbit {tensorbit.__version__}")
        return 0
    if name not in COMMANDS:
        say(f"error: unknown command {name!r}. {suggest(name, COMMANDS)}")
        return 2
    module = importlib.import_module(f"tensorbit.cli.{COMMANDS[name].module}")
    run = getattr(module, COMMANDS[name].function or name)
    trouble = BAD_INPUT if name in ("run", "eval", "diff") else 1  # for these, 1 is a missed gate or a difference
    return guarded(lambda: run(rest), trouble)
