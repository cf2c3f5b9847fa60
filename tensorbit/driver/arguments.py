"""Turn the flags of a run into Snakemake's arguments."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

import tensorbit
from tensorbit.artifacts import digest, write_bytes
from tensorbit.data.decoding import open_text
from tensorbit.errors import TensorbitError
from tensorbit.machine import available_cores
from tensorbit.sizes import UNIT

PROFILE_FLAGS = ("--profile", "--workflow-profile")
CONFIG_FILE_FLAGS = ("--configfile", "--configfiles")
PLACEMENT_FLAGS = ("-c", "-j", "--cores", "--jobs", "--profile", "--executor")  # which say where jobs run


def workflow_root() -> Path:
    """The live files in a checkout, else the wheel's copies."""
    package = Path(tensorbit.__file__).parent
    return package / "packaged" if (package / "packaged").is_dir() else package.parent


def _resolve(word: str, flag: str) -> str:
    """Find the packaged `profiles/slurm` and `config/mistral-7b.yaml` from any folder."""
    if flag not in (*PROFILE_FLAGS, *CONFIG_FILE_FLAGS):
        return word
    path = Path(word)
    if not path.exists() and (workflow_root() / word).exists():
        path = workflow_root() / word
    return str(_readable_config(path) if flag in CONFIG_FILE_FLAGS else path)


def _readable_config(path: Path) -> Path:
    """Snakemake reads only UTF-8, and blames tabs for any mistake."""
    if not path.is_file():
        raise TensorbitError(f"There is no config file {path}. Check the path.")
    with open_text(path) as file:
        text = file.read()
    try:
        settings = yaml.safe_load(text)
    except yaml.YAMLError as error:
        line = ""
        if mark := getattr(error, "problem_mark", None):
            lines = [*text.split("\n"), ""]
            line = f", line {mark.line + 1} ({lines[mark.line].strip()[:80]})"
        raise TensorbitError(
            f"{path}{line}: not valid YAML. Indent with spaces, and if a value holds any of * : # {{ @, quote it."
        ) from None
    if not isinstance(settings, dict | None):
        raise TensorbitError(f"{path} holds no settings. Write one to a line, as in `sparsity: 2:4`.")
    text = text if settings else "{}"
    if text.encode() == path.read_bytes():
        return path
    copy = Path(".snakemake", f"config-{digest(text)[:12]}.yaml")
    write_bytes(copy, text.encode())
    return copy


def snakemake_arguments(arguments: Sequence[str]) -> list[str]:
    """The user's, after our Snakefile, profile and cores."""
    resolved: list[str] = []
    flag = ""
    for word in arguments:
        if resolved and resolved[-1].startswith("max_size=") and re.fullmatch(UNIT, word, re.IGNORECASE):
            resolved[-1] += word  # the shell has split max_size=1.5 GB
            continue
        if not word.startswith("-"):
            resolved.append(_resolve(word, flag))
            continue
        flag, _, value = word.partition("=")
        resolved.append(f"{flag}={_resolve(value, flag)}" if value else word)
    # By its full path, or any folder here that is named `default` would be taken for it.
    profile = Path(_resolve("profiles/default", "--workflow-profile")).absolute()
    defaults = ["--workflow-profile", str(profile), "--snakefile", str(workflow_root() / "Snakefile")]
    if not any(word.startswith(PLACEMENT_FLAGS) for word in arguments):
        defaults = ["--cores", str(available_cores()), *defaults]
    return [*defaults, *resolved]
