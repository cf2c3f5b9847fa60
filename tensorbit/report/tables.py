"""Tables on disk."""

from pathlib import Path
from typing import Any

import pandas as pd

from tensorbit.artifacts import write_bytes


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula; an apostrophe keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_table(path: Path, table: pd.DataFrame) -> Path:
    write_bytes(path, table.map(_as_text).to_csv(sep="\t", index=False, lineterminator="\r\n").encode())
    return path
