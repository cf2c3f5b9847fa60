"""`tensorbit run` and `tensorbit clean`."""

import io
import os
import sys
from contextlib import redirect_stderr
from pathlib import Path

import yaml

import tensorbit
from tensorbit.artifacts import digest, user_cache, write_bytes
from tensorbit.cli.common import Parser
from tensorbit.cli.console import SNAKEMAKE, is_news
from tensorbit.data.decoding import open_text
from tensorbit.errors import TensorbitError
from tensorbit.machine import available_cores
from tensorbit.pipeline.clean import clean as free_intermediates
from tensorbit.progress import size
from tensorbit.recipe import Recipe
from tensorbit.storage import open_results


def workflow_root() -> Path:
    """The live files in a checkout, else the wheel's copies."""
    package = Path(tensorbit.__file__).parent
    return package / "packaged" if (package / "packaged").is_dir() else package.parent


def _resolve(word: str, flag: str, root: Path) -> str:
    """Find the packaged `profiles/slurm` and `config/mistral-7b.yaml` from any folder."""
    if flag not in ("--profile", "--workflow-profile", "--configfile", "--configfiles"):
        return word
    found = next((place for place in (Path(word), root / word) if place.exists()), Path(word))
    return str(_readable_config(found) if flag.startswith("--configfile") else found)


def _readable_config(path: Path) -> Path:
    """Snakemake reads only UTF-8, and blames tabs for any mistake."""
    if not path.is_file():
        raise TensorbitError(f"There is no config file {path}. Check the path.")
    with open_text(path) as file:
        text = file.read()
    try:
        settings = yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1} ({[*text.split(chr(10)), ''][mark.line].strip()[:80]})" if mark else ""
        raise TensorbitError(
            f"{path}{line}: not valid YAML. Indent with spaces, and if a value holds any of * : # {{ @, quote it."
        ) from None
    if not isinstance(settings, dict | None):
        raise TensorbitError(f"{path} holds no settings. Write one to a line, as in `sparsity: 2:4`.")
    text = text if settings else "{}"
    if text.encode() == path.read_bytes():
        return path
    write_bytes(copy := Path(".snakemake", f"config-{digest(text)[:12]}.yaml"), text.encode())
    return copy


def run(arguments: list[str]) -> int:
    from snakemake import cli
    from snakemake.exceptions import CliException, WorkflowError
    from snakemake_interface_common.exceptions import ApiError

    root, flag, passed = workflow_root(), "", []
    for word in arguments:
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            passed.append(flag + equals + (value and _resolve(value, flag, root)))
        else:
            passed.append(_resolve(word, flag, root))
    placed = ("-c", "-j", "--cores", "--jobs", "--profile", "--executor")
    cores = [] if any(word.startswith(placed) for word in passed) else ["--cores", str(available_cores())]
    # By its full path, or any folder here that is named `default` would be taken for it.
    profile = next(place for place in (Path.cwd(), root) if (place / "profiles/default").is_dir()) / "profiles/default"
    sys.argv = [
        "snakemake",
        *cores,
        "--workflow-profile",
        str(profile),
        "--snakefile",
        str(root / "Snakefile"),
        *passed,
    ]
    SNAKEMAKE.addFilter(is_news)
    _lend_a_cache()
    with redirect_stderr(said := io.StringIO()):  # it announces the profile
        try:
            parser, options = cli.parse_args(sys.argv[1:])
        except SystemExit as stop:
            if not stop.code:
                raise
            raise TensorbitError(said.getvalue().rpartition("error: ")[2].strip()) from None
    try:
        return int(not cli.args_to_api(options, parser))
    except (CliException, ApiError, WorkflowError) as error:
        raise TensorbitError(str(error)) from None


def _lend_a_cache() -> None:
    """Snakemake insists on a cache in the home folder, which a container may not let it write."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    if user_cache() != usual:
        os.environ.setdefault("HF_HOME", str(usual / "huggingface"))  # a login there still counts
        os.environ["XDG_CACHE_HOME"] = str(user_cache())


def clean(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit clean", description="Free hidden states, gradients and merged shards.")
    parser.add_argument("--results", default=Recipe.results, help="a folder, or s3://BUCKET/PREFIX")
    parser.add_argument("--downloads", action="store_true", help="also free the downloaded weights")
    options = parser.parse(arguments)
    print(f"Freed {size(free_intermediates(open_results(options.results), options.downloads))}.")
