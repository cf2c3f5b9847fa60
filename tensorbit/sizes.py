"""Read a file's size as people write it."""

import re
from typing import NamedTuple

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
UNIT = r"(?:bpw|[kmgt]i?b?|b|%)"
ADVICE = (
    "Give a size such as 100MB or 1.5GB, bits a weight such as 4.5bpw, or a share of the source such as 0.3 or 30%."
)


class Size(NamedTuple):
    """One of the three is given."""

    byte_count: int | None = None
    share: float | None = None  # of the source's weights
    bits_per_weight: float | None = None  # of the whole file


def has_decimal_comma(text: str) -> bool:
    """As 1,5GB and 0,3 have. In 1GB,2GB and 0.3,0.4 the comma makes a list."""
    return re.fullmatch(rf"\s*\d+,\d+\s*{UNIT}?\s*", text, re.IGNORECASE) is not None


def parse_size(value: object) -> Size:
    if isinstance(value, Size):
        return value
    text = str(value).strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}\D*", text):
        raise ValueError("could have a decimal comma or a thousands separator. Write it with a point, or with neither.")
    found = re.fullmatch(rf"(\d*[.,]?\d+)\s*({UNIT}?)", text)
    number = float(found[1].replace(",", ".")) if found else 0
    if not found or number == 0:
        raise ValueError(f"is not allowed. {ADVICE}")
    unit = found[2]
    if unit == "bpw":
        return Size(bits_per_weight=number)
    if unit not in ("", "%"):
        return Size(byte_count=max(1, round(number * UNITS[unit.removesuffix("b")])))
    share = number / 100 if unit == "%" else number
    if share > 1:
        raise ValueError(f"has no unit, and as a share it is above 1. {ADVICE}")
    return Size(share=share)
