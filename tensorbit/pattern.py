"""The N:M pattern, and how a matrix of pruned floats or of integers is laid out (docs/format.md)."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorbit.errors import TensorbitError

TILE = 16  # rows stored side by side: one cache line of 16-bit pairs
MAX_M = 32
STRIP = 64  # columns of integers that are packed together, and whose inputs are rounded together
STEP = 4  # neighbouring stored integers of a row, which one instruction multiplies and adds up

Array = Any  # a numpy array or a torch tensor


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


class Pattern(NamedTuple):
    """At most `n` non-zero weights in every `m` consecutive inputs."""

    n: int
    m: int

    def __str__(self) -> str:
        return f"{self.n}:{self.m}"

    @classmethod
    def parse(cls, value: object) -> "Pattern":
        if isinstance(value, Pattern):
            return value
        if type(value) is int and value > 60:  # YAML 1.1 reads an unquoted 2:4 in base 60
            value = f"{value // 60}:{value % 60}"
        match = re.fullmatch(r"\s*(\d{1,4})\s*(?::|/|of)\s*(\d{1,4})\s*", str(value), re.IGNORECASE)
        if not match:
            raise TensorbitError(f"sparsity {value!r} is not of the form N:M. Write, for example, 2:4.")
        pattern = cls(int(match[1]), int(match[2]))
        if not 0 < pattern.n < pattern.m <= MAX_M:
            raise TensorbitError(
                f"sparsity {pattern} is impossible: N is the number kept of every M, so 0 < N < M <= {MAX_M}."
            )
        return pattern

    @property
    def within_two_of_four(self) -> bool:
        """Whether every matrix of this pattern is also 2:4."""
        return (self.n <= 2 and self.m % 4 == 0) or self.n == 1

    def values_shape(self, rows: int, columns: int) -> tuple[int, int, int, int]:
        return ceil_div(rows, TILE), columns // self.m, TILE, self.n

    def positions_shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        groups_per_word = 32 // self.m
        return ceil_div(rows, TILE), ceil_div(columns // self.m, groups_per_word), TILE


def parse_sparsity(value: object) -> Pattern | None:
    return None if str(value).strip().lower() in ("none", "dense") else Pattern.parse(value)


class Plane(NamedTuple):
    """Some of the bits of every code in a strip. A byte holds those of several steps, the earliest highest."""

    width: int  # bits of each code
    low_bit: int  # of the code
    first_vector: int

    def locate(self, step: int) -> tuple[int, int]:
        """The vector that holds a step's bits, and how far they are shifted left in its bytes."""
        vector, bits_before = divmod(step * self.width, 8)
        return self.first_vector + vector, 8 - bits_before - self.width


class Packing(NamedTuple):
    """How a strip of integers is stored. The kernels are specialised by this alone.

    A vector is 64 bytes, STEP for each row of a tile.
    """

    bits: int
    codebook: tuple[int, ...]  # the level of each code. Empty if a code is its level, in two's complement.
    group_size: int  # columns that share a scale
    sparse: bool  # whether it stores two of each four columns, and their positions

    @property
    def levels(self) -> tuple[int, ...]:
        """The level of each code, with or without a codebook."""
        half = 2 ** (self.bits - 1)
        return self.codebook or (*range(half), *range(-half, 0))

    @property
    def steps(self) -> int:
        stored = STRIP // 2 if self.sparse else STRIP
        return stored // STEP

    @property
    def vectors(self) -> int:
        return self.steps * self.bits // 8

    @property
    def groups(self) -> int:
        return STRIP // self.group_size

    @property
    def planes(self) -> tuple[Plane, ...]:
        """The code's lowest 8, 4 or 2 bits, and then any that are left."""
        width = max(width for width in (2, 4, 8) if width <= self.bits)
        low = Plane(width, low_bit=0, first_vector=0)
        if width == self.bits:
            return (low,)
        return low, Plane(self.bits - width, low_bit=width, first_vector=self.steps * width // 8)


class Operand(NamedTuple):
    """A stored matrix, as the compiled products take it."""

    columns: int
    dtype: str
    values: Array
    pattern: Pattern | None = None
    positions: Array | None = None
    bits: int = 0  # of each value, if they are integers; these then have the fields below
    scales: Array | None = None
    factors: Array | None = None
    codebook: tuple[int, ...] = ()
    group_size: int = STRIP

    @property
    def packing(self) -> Packing:
        return Packing(self.bits, self.codebook, self.group_size, sparse=self.pattern is not None)

    def from_row(self, first: int) -> "Operand":
        """The rows from `first` on, which is a multiple of TILE."""
        start = first // TILE if self.bits or self.pattern else first
        arrays = {name: getattr(self, name) for name in ("values", "positions", "scales")}
        return self._replace(**{name: array[start:] for name, array in arrays.items() if array is not None})


@dataclass(frozen=True)
class Packed:
    """The kept values of a [rows, columns] matrix, as raw bits, and their positions."""

    values: Array  # int16 or int32 [tiles, groups, TILE, n]
    positions: Array  # int32 [tiles, words, TILE]
    rows: int
    pattern: Pattern
    dtype: str

    @property
    def columns(self) -> int:
        return int(self.values.shape[1]) * self.pattern.m

    def operand(self) -> Operand:
        return Operand(self.columns, self.dtype, self.values, self.pattern, self.positions)

    def tiles(self, first: int, last: int) -> "Packed":
        """A view of the rows from the start of `first`'s tile up to `last`."""
        tiles = slice(first // TILE, ceil_div(last, TILE))
        return Packed(self.values[tiles], self.positions[tiles], last - tiles.start * TILE, self.pattern, self.dtype)
