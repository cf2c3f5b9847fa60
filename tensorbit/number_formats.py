"""The number formats in which weights can be stored as integers: one row of `FORMATS` for each.

    weight[row, column] = (level[row, column] * scale[row, group] - offset[row, group]) * factor[column]

The solver, the container, the kernels and distillation all take what they need to know from the row.
A file names its rows, so a released row never changes its bits, levels, group size or way of storing scales.
"""

from dataclasses import dataclass, field, replace

from tensorbit.pattern import ceil_div
from tensorbit.scale_schemes import AffineScales, FloatScales, RowScale, ScaleScheme, SuperblockScales

SOURCE_BITS = 16  # what the settings and the tables call a tensor that keeps its source's type
WIDTHS = (2, 3, 4, 5, 6, 8)  # those that one or two bit planes make
MOST_CODEBOOK_BITS = 5  # a byte shuffle looks up 16 levels, and the kernels spend at most two on a weight
GROUP_SIZES = (32, 64)  # that our kernels multiply by. A format with superblocks is decoded instead.


@dataclass(frozen=True)
class NumberFormat:
    name: str
    bits: int
    # The values that a weight can take, rising: all the integers of its bits, or any codebook of int8 values.
    # A codebook without 0 can hold only a dense or a 2:4 matrix, since other patterns store zeros.
    # On AVX2, dense products are faster if no two levels are more than 128 apart, as from -64 to 64.
    levels: tuple[int, ...]
    # The solver tries a scale for each of these. It puts a group's extreme weight that far beyond the last level,
    # so above 0 the weight is clipped.
    scale_trials: tuple[float, ...]
    # A column's factor is its weights' size to the first power, over its input's size to the second, as in AWQ.
    # Rounding the inputs wants 0.5 of each, and coarse weights want less of the input's.
    factor_powers: tuple[float, float] = (0.5, 0.22)
    # The mean squared error that it leaves in weights of size 1. `python -m benchmarks.levels` measures it.
    noise: float = 0.0
    level_pace: float = 1.0  # how much faster than distillation's rate the levels must move, to cross to the next
    group_size: int = 64  # columns of a row that share a scale
    scales: ScaleScheme = field(default_factory=FloatScales)
    # The share by which llama.cpp, decoding on a CPU, takes longer over a byte of it than over one of Q4_K.
    # `python -m benchmarks.gguf_types` measures it.
    slowdown: float = 0.0

    def __post_init__(self) -> None:
        if self.bits not in WIDTHS or not (self.has_superblocks or self.group_size in GROUP_SIZES):
            raise ValueError(f"{self.name} must have bits among {WIDTHS}, and a group size among {GROUP_SIZES}")
        if list(self.levels) != sorted(set(self.levels) & set(range(-128, 128))):
            raise ValueError(f"the levels of {self.name} must rise, and fit in int8")
        if not 2 <= len(self.levels) <= 2**self.bits:
            raise ValueError(f"{self.name} must have from 2 to {2**self.bits} levels")
        if not (self.even or self.is_decoded) and self.bits > MOST_CODEBOOK_BITS:
            raise ValueError(f"{self.name} has over {MOST_CODEBOOK_BITS} bits, so its levels must be even")

    @property
    def even(self) -> bool:
        """Whether the levels are all the signed integers of its bits."""
        return self.levels == even_levels(self.bits)

    @property
    def codebook(self) -> tuple[int, ...]:
        """The level of each stored code, and 0 for a spare code. Empty if even, where a code is its level."""
        if self.even:
            return ()
        return self.levels + (0,) * (2**self.bits - len(self.levels))

    @property
    def has_superblocks(self) -> bool:
        return isinstance(self.scales, SuperblockScales)

    @property
    def is_decoded(self) -> bool:
        """Whether our runtime has no kernel for it, and turns it into floats as it loads."""
        return self.has_superblocks or self.scales.has_offsets

    @property
    def usable_levels(self) -> tuple[int, ...]:
        """Those that the solver chooses among."""
        if isinstance(self.scales, RowScale):
            return tuple(level for level in self.levels if abs(level) <= self.scales.limit)
        return self.levels

    @property
    def holds_zeros(self) -> bool:
        """Whether any weight can be exactly 0, as a pruned one must."""
        return 0 in self.levels and not self.scales.has_offsets

    def row_bytes(self, columns: int, group_size: int, float_bytes: int) -> int:
        """What a row takes in another runtime's file, which may have smaller groups and has its own type of floats."""
        level_bytes = ceil_div(columns, group_size) * group_size * self.bits // 8
        return level_bytes + self.scales.row_bytes(columns, group_size, float_bytes)


def even_levels(bits: int) -> tuple[int, ...]:
    half = 2 ** (bits - 1)
    return tuple(range(-half, half))


def _between(first: float, last: float, count: int = 12) -> tuple[float, ...]:
    return tuple(first + (last - first) * index / (count - 1) for index in range(count))


INT4 = NumberFormat("int4", 4, even_levels(4), _between(-0.6, 2.2), noise=9.1e-3, level_pace=4.0)
INT6 = NumberFormat("int6", 6, even_levels(6), _between(-2.5, 0.8), noise=5.8e-4, level_pace=2.0)
INT8 = NumberFormat("int8", 8, even_levels(8), _between(-3, 0, 4), factor_powers=(0.5, 0.5), noise=3.6e-5)
# These levels lie closer together near 0, where most weights are. They span at most 128, which AVX2 multiplies faster.
UNEVEN3 = NumberFormat(
    name="uneven3",
    bits=3,
    levels=(-74, -45, -27, -13, 0, 15, 31, 54),
    scale_trials=_between(-10, 34),
    noise=2.9e-2,
    level_pace=6.0,
)
UNEVEN4 = NumberFormat(
    name="uneven4",
    bits=4,
    levels=(-69, -53, -41, -32, -25, -18, -12, -6, 0, 6, 12, 19, 26, 35, 45, 59),
    scale_trials=_between(-10, 12),
    noise=7.0e-3,
    level_pace=4.0,
)
UNEVEN5 = NumberFormat(
    name="uneven5",
    bits=5,
    levels=(
        *(-67, -57, -49, -43, -38, -33, -29, -25, -21, -18, -15, -12, -9, -6, -4, -2),
        *(0, 2, 5, 8, 11, 14, 17, 20, 23, 27, 31, 35, 40, 46, 53, 61),
    ),
    scale_trials=_between(-11, 4),
    noise=1.7e-3,
    level_pace=3.0,
)

OWN_FORMATS = (UNEVEN3, INT4, UNEVEN4, UNEVEN5, INT6, INT8)

# llama.cpp's types with a float for each group, under its names for them.
Q4_0 = replace(INT4, name="q4_0", group_size=32, scale_trials=_between(-1, 1.5), noise=7.2e-3)
IQ4_NL = NumberFormat(
    name="iq4_nl",
    bits=4,
    levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    scale_trials=_between(-26, 18),
    noise=5.8e-3,
    level_pace=4.0,
    group_size=32,
    slowdown=0.2,
)
Q5_0 = NumberFormat(
    "q5_0", 5, even_levels(5), _between(-1.8, 1), noise=1.8e-3, level_pace=3.0, group_size=32, slowdown=0.5
)
Q8_0 = replace(INT8, name="q8_0", group_size=32, noise=2.7e-5)

# Its types with superblocks.
Q2_K = NumberFormat(
    name="Q2_K",
    bits=2,
    levels=tuple(range(4)),
    scale_trials=_between(-0.2, 1, 9),
    noise=7.1e-2,
    level_pace=6.0,
    group_size=16,
    scales=SuperblockScales(4, has_offsets=True),
    slowdown=0.45,
)
Q3_K = NumberFormat(
    name="Q3_K",
    bits=3,
    levels=even_levels(3),
    scale_trials=_between(-0.9, 1.1),
    noise=2.2e-2,
    level_pace=6.0,
    group_size=16,
    scales=SuperblockScales(6),
    slowdown=1.0,
)
IQ4_XS = replace(IQ4_NL, name="IQ4_XS", noise=5.9e-3, scales=SuperblockScales(6), slowdown=0.75)
Q4_K = NumberFormat(
    name="Q4_K",
    bits=4,
    levels=tuple(range(16)),
    scale_trials=_between(-1.1, 0.8, 10),
    noise=5.2e-3,
    level_pace=4.0,
    group_size=32,
    scales=SuperblockScales(6, has_offsets=True),
)
Q5_K = replace(
    Q4_K,
    name="Q5_K",
    bits=5,
    levels=tuple(range(32)),
    scale_trials=_between(-1.4, 0.7, 10),
    noise=1.26e-3,
    level_pace=3.0,
    slowdown=0.35,
)
Q6_K = replace(
    INT6,
    name="Q6_K",
    scale_trials=_between(-5, 0.7, 24),
    noise=3.0e-4,
    group_size=16,
    scales=SuperblockScales(8),
    slowdown=0.15,
)
SUPERBLOCK_FORMATS = (Q2_K, Q3_K, IQ4_XS, Q4_K, Q5_K, Q6_K)


def _affine(bits: int, scale_trials: tuple[float, ...], noise: float, level_pace: float) -> NumberFormat:
    levels = tuple(range(2**bits))
    return NumberFormat(
        f"affine{bits}", bits, levels, scale_trials, noise=noise, level_pace=level_pace, scales=AffineScales()
    )


# For MLX. At 8 bits, an offset would gain nothing that counts.
AFFINE_FORMATS = (
    _affine(2, _between(0.2, 1.5, 9), noise=1.1e-1, level_pace=6.0),
    _affine(3, _between(-0.3, 1.2, 9), noise=2.9e-2, level_pace=6.0),
    _affine(4, _between(-0.8, 1.0, 10), noise=7.1e-3, level_pace=4.0),
    _affine(5, _between(-1.2, 0.7, 10), noise=1.7e-3, level_pace=3.0),
    _affine(6, _between(-1.6, 0.6, 10), noise=4.1e-4, level_pace=2.0),
)

# For vLLM, one of whose kernels takes no negative scale.
INT4_POSITIVE = replace(INT4, name="int4-positive", scales=FloatScales(positive=True), noise=1.0e-2)
INT8_POSITIVE = replace(INT8, name="int8-positive", scales=FloatScales(positive=True))

# For ONNX Runtime's fastest product, which takes one scale a row. Without VNNI, levels beyond 64 can overflow in it.
# It rounds all its inputs with one scale, so the factors even those out more than the weights.
INT8_ROWS = replace(INT8, name="int8-rows", scales=RowScale(limit=64), factor_powers=(0.3, 0.75), noise=3.1e-4)

# Only in files of earlier releases, which kept the scales of these two types as floats. Each with today's row.
FLATTENED_SUPERBLOCKS = {
    replace(IQ4_NL, name="iq4_xs"): IQ4_XS,
    replace(INT6, name="q6_k", group_size=32, noise=4.3e-4): Q6_K,
}

EXPORT_FORMATS = (
    Q4_0,
    IQ4_NL,
    Q5_0,
    Q8_0,
    *SUPERBLOCK_FORMATS,
    *AFFINE_FORMATS,
    INT4_POSITIVE,
    INT8_POSITIVE,
    INT8_ROWS,
)
FORMATS = {row.name: row for row in (*OWN_FORMATS, *EXPORT_FORMATS, *FLATTENED_SUPERBLOCKS)}
# What the settings `bits` and `table_bits` choose for our own runtime: the first row of each width.
BY_BITS = {row.bits: row for row in reversed(OWN_FORMATS)}
