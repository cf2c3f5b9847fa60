"""Match the globs of the settings `ignore` and `keep_whole` against the names of tensors."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from tensorbit.errors import TensorbitError


def matches(glob: str, name: str) -> bool:
    """A glob may name any run of a dotted name's parts: `down_proj`, `layers.0`, `*.mlp.*`."""
    return fnmatchcase(f".{name}.", f"*.{glob}.*") or fnmatchcase(name, glob)


def require_matches(globs: Sequence[str], names: Sequence[str], setting: str = "ignore") -> None:
    for glob in globs:
        if not any(matches(glob, name) for name in names):
            example = f", such as {names[len(names) // 2]}" if names else ""
            raise TensorbitError(f"{setting}: {glob!r} matches nothing. Write a glob over this model's names{example}.")
