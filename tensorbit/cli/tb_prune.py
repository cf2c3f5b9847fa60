"""`tb-prune`, with the flags of the original (docs/tb01.md)."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tensorbit.cli.common import Parser, add_force, guarded, path
from tensorbit.errors import TensorbitError, say
from tensorbit.pattern import Pattern
from tensorbit.recipe import Recipe, parse_recipes

# The original's description of a model, and its defaults. A config.json beside the file replaces them.
DESCRIPTION = {
    "hidden_size": 4096,
    "num_heads": 32,
    "num_kv_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 32000,
    "max_seq_len": 2048,
}
SETTINGS = {
    "sparsity": "N:M, keeping N of every M (default: 2:4)",
    "method": "EHAP or Magnitude (default: EHAP where the whole model is at hand)",
    "strategy": "OneShot, Iterative or BlockOBS (default: Iterative)",
}
PLAIN_SETTINGS = (
    *("damping", "ignore", "keep_dense"),
    *("calibration", "calibration_samples", "sequence_length", "text_column"),
    *("device", "threads", "seed"),
)
SETTINGS |= dict.fromkeys(PLAIN_SETTINGS, "as in config/README.md")


def _parser() -> Parser:
    parser = Parser(prog="tb-prune", description="Prune one safetensors file into .tb files and a model.tbm.")
    parser.add_argument("--model", type=path, metavar="FILE")
    parser.add_argument("--output", type=path, default=Path("output.tb"), help="a folder with --model, else a file")
    parser.add_argument("--mock-size", type=int, metavar="N", help="without --model: prune N random weights (4096)")
    for key, text in SETTINGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", help=text)
    add_force(parser)
    parser.add_argument("--architecture")
    for key in DESCRIPTION:
        aliases = ["--intermediate"] if key == "intermediate_size" else []
        parser.add_argument(f"--{key.replace('_', '-')}", *aliases, type=int, metavar="N")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse(sys.argv[1:] if arguments is None else arguments)
    if options.model and options.mock_size is not None:
        parser.error("give --model or --mock-size, not both")
    return guarded(lambda: _prune(options))


def _prune(options: argparse.Namespace) -> None:
    from tensorbit.machine import available_cores, prepare_process

    for pattern in (options.sparsity or "2:4").split(","):
        Pattern.parse(pattern)  # TB01 holds no integers, so `none` means nothing here
    recipes = parse_recipes({key: getattr(options, key) for key in SETTINGS})
    if len(recipes) > 1:
        raise TensorbitError("tb-prune takes one sparsity and one strategy. For a sweep, use `tensorbit run`.")
    threads = recipes[0].threads or available_cores()
    if "numba" not in sys.modules:
        prepare_process(threads)
    if options.model:
        _prune_file(options, recipes[0])
    else:
        _prune_mock(options, recipes[0])


def _prune_mock(options: argparse.Namespace, recipe: Recipe) -> None:
    from tensorbit.formats.tb01 import Original
    from tensorbit.formats.verify import verify_store
    from tensorbit.legacy.mock import write_mock_tensor

    assert recipe.sparsity is not None
    count = 4096 if options.mock_size is None else options.mock_size
    say("Random weights have no activations, so they are pruned by magnitude.")
    write_mock_tensor(options.output, count, recipe.sparsity, options.force)
    verify_store(Original(options.output, lone=True))
    print(f"{options.output}: {count} weights at {recipe.sparsity}, read back and checked")


def _prune_file(options: argparse.Namespace, recipe: Recipe) -> None:
    from tensorbit.legacy.single_file import prune_file

    flags = {key: getattr(options, key) for key in (*DESCRIPTION, "architecture")}
    given = {key: value for key, value in flags.items() if value is not None}
    defaults = {"architecture": "llama", **DESCRIPTION, "norm_eps": 1e-5, "rope_theta": 10000.0}
    insist = options.method is not None and recipe.method == "ehap"
    store = prune_file(options.model, options.output, recipe, insist, defaults, given, options.force)
    pruned = sum(entry.pattern is not None for entry in store.entries.values())
    print(f"{store.path}: {len(store.entries)} tensors, {pruned} of them {recipe.sparsity}, read back and checked")
