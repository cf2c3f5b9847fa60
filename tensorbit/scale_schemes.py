"""The ways in which a number format stores the scales of its groups. Each row of `FORMATS` names one."""

from dataclasses import dataclass

from tensorbit.pattern import ceil_div

SUPERBLOCK = 256  # columns whose groups share a step
FINEST_FP16 = 2.0**-24
STEP_BYTES = 2  # in a GGUF file, where a step is in fp16


@dataclass(frozen=True)
class FloatScales:
    """Each group has a float of its own, which a container holds in bf16."""

    positive: bool = False  # otherwise a scale may be negative, which mirrors the levels

    has_offsets = False
    column_multiple = 1

    def row_bytes(self, columns: int, group_size: int, float_bytes: int) -> int:
        """What the scales of one row take in another runtime's file."""
        return ceil_div(columns, group_size) * float_bytes


@dataclass(frozen=True)
class RowScale(FloatScales):
    """Stored likewise, but the solver gives a whole row one scale, and keeps the levels within `limit` of 0."""

    positive: bool = True
    limit: int = 127


@dataclass(frozen=True)
class AffineScales(FloatScales):
    """As in MLX: each group has a float for its offset too. A weight is its level times the scale, less the offset."""

    positive: bool = True

    has_offsets = True
    column_multiple = 64

    def row_bytes(self, columns: int, group_size: int, float_bytes: int) -> int:
        return 2 * super().row_bytes(columns, group_size, float_bytes)


@dataclass(frozen=True)
class SuperblockScales:
    """As in llama.cpp's K types: each scale is a whole multiple of its superblock's step, and takes a few bits.

    With offsets, a weight is its level times the scale, less the group's offset. Offsets have a step of their own.
    """

    bits: int
    has_offsets: bool = False

    column_multiple = SUPERBLOCK

    @property
    def positive(self) -> bool:
        return self.has_offsets

    @property
    def largest_multiple(self) -> int:
        return 2**self.bits - 1 if self.positive else 2 ** (self.bits - 1) - 1

    @property
    def numbers(self) -> int:
        """That each group has: its scale, and perhaps its offset."""
        return 2 if self.has_offsets else 1

    def row_bytes(self, columns: int, group_size: int, float_bytes: int) -> int:
        return self.numbers * (columns // group_size * self.bits // 8 + columns // SUPERBLOCK * STEP_BYTES)


ScaleScheme = FloatScales | SuperblockScales
