"""`tensorbit run` and `tensorbit clean`."""

import os
import sys
from pathlib import Path

import tensorbit
from tensorbit.artifacts import digest, write_bytes
from tensorbit.cli.common import Parser, path
from tensorbit.data.decoding import open_text
from tensorbit.pipeline import audit
from tensorbit.progress import size
from tensorbit.recipe import Recipe


def workflow_root() -> Path:
    """The live files in a checkout, else the wheel's copies."""
    package = Path(tensorbit.__file__).parent
    return package / "packaged" if (package / "packaged").is_dir() else package.parent


def _resolve(word: str, flag: str, root: Path) -> str:
    """Find the packaged `profiles/slurm` and `config/mistral-7b.yaml` from any folder."""
    if flag not in ("--profile", "--workflow-profile", "--configfile", "--configfiles"):
        return word
    found = next((place for place in (Path(word), root / word) if place.exists()), None)
    if found is None or not flag.startswith("--configfile"):
        return str(found or word)
    with open_text(found) as file:  # Snakemake reads only UTF-8
        text = file.read()
    if text.encode() == found.read_bytes():
        return str(found)
    write_bytes(copy := Path(".snakemake", f"config-{digest(text)[:12]}.yaml"), text.encode())
    return str(copy)


def run(arguments: list[str]) -> None:
    root, flag, passed = workflow_root(), "", []
    for word in arguments:
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            passed.append(flag + equals + (value and _resolve(value, flag, root)))
        else:
            passed.append(_resolve(word, flag, root))
    placed = ("-c", "-j", "--cores", "--jobs", "--profile", "--executor")
    cores = [] if any(word.startswith(placed) for word in passed) else ["--cores", "all"]
    os.execv(
        sys.executable, [sys.executable, "-m", "snakemake", "--snakefile", str(root / "Snakefile"), *cores, *passed]
    )


def clean(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit clean", description="Free hidden states, gradients and merged shards.")
    parser.add_argument("--results", type=path, default=Path(Recipe.results))
    parser.add_argument("--downloads", action="store_true", help="also free the downloaded weights")
    options = parser.parse(arguments)
    print(f"Freed {size(audit.clean(options.results, options.downloads))}.")
