"""What sequences of tokens have in common."""

import itertools
from collections.abc import Sequence


def shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
    return [column[0] for column in columns]
