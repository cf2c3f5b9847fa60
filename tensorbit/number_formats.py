"""The number formats in which weights can be stored as integers: one row of `FORMATS` for each.

    weight[row, column] = level[row, column] * scale[row, group] * factor[column]

The solver, the container, the kernels and distillation all take what they need to know from the row.
A file names its rows, so a released row never changes its bits, levels or group.
"""

from dataclasses import dataclass, replace

SOURCE_BITS = 16  # what the settings and the tables call a tensor that keeps its source's type
WIDTHS = (2, 3, 4, 5, 6, 8)  # those that one or two bit planes make
MOST_CODEBOOK_BITS = 5  # a byte shuffle looks up 16 levels, and the kernels spend at most two on a weight
GROUP_SIZES = (32, 64)
SUPERBLOCK = 256  # columns whose scales some of llama.cpp's types store together
LARGEST_MULTIPLE = 31  # of a superblock's step, that a scale can be


@dataclass(frozen=True)
class NumberFormat:
    name: str
    bits: int
    # The values that a weight can take, rising: all the integers of its bits, or any table of int8 values.
    # A table without 0 can hold only a dense or a 2:4 matrix, since other patterns store zeros.
    # On AVX2, dense products are faster if no two levels are more than 128 apart, as from -64 to 64.
    levels: tuple[int, ...]
    # The solver tries a scale for each of these. It puts a group's largest weight that far beyond the lowest level,
    # so above 0 the weight is clipped.
    scale_trials: tuple[float, ...]
    # A column's factor is its weights' size to the first power, over its input's size to the second.
    # Rounding the inputs wants 0.5 of each, and coarse weights want less of the input's.
    factor_powers: tuple[float, float]
    # The mean squared error that it leaves in weights of size 1. `python -m benchmarks.levels` measures it.
    noise: float = 0.0
    refits: int = 1  # of the levels and then the scales, after rounding. A second gains under 1%.
    level_pace: float = 1.0  # how much faster than distillation's rate the levels must move, to cross to the next
    group_size: int = 64  # columns of a row that share a scale
    positive_scales: bool = False  # otherwise a scale's sign puts the group's largest weight at the lowest level
    # Above 0, the solver gives all the groups of a row one scale, and keeps the levels within this of 0.
    row_limit: int = 0
    # Above 0, the scales of a superblock are whole multiples of one step, and take this many bytes in a GGUF file.
    superblock_bytes: int = 0

    def __post_init__(self) -> None:
        if self.bits not in WIDTHS or self.group_size not in GROUP_SIZES:
            raise ValueError(f"{self.name} must have bits among {WIDTHS}, and a group_size among {GROUP_SIZES}")
        if list(self.levels) != sorted(set(self.levels) & set(range(-128, 128))):
            raise ValueError(f"the levels of {self.name} must rise, and fit in int8")
        if not 2 <= len(self.levels) <= 2**self.bits:
            raise ValueError(f"{self.name} must have from 2 to {2**self.bits} levels")
        if not self.even and self.bits > MOST_CODEBOOK_BITS:
            raise ValueError(f"{self.name} has over {MOST_CODEBOOK_BITS} bits, so its levels must be even")

    @property
    def even(self) -> bool:
        """Whether the levels are all the integers of its bits."""
        return self.levels == even_levels(self.bits)

    @property
    def codebook(self) -> tuple[int, ...]:
        """The level of each stored code, and 0 for a spare code. Empty if even, where a code is its level."""
        if self.even:
            return ()
        return self.levels + (0,) * (2**self.bits - len(self.levels))


def even_levels(bits: int) -> tuple[int, ...]:
    half = 2 ** (bits - 1)
    return tuple(range(-half, half))


INT4 = NumberFormat(
    name="int4",
    bits=4,
    levels=even_levels(4),
    scale_trials=(0.0, -1.0, -0.5, 0.45, 0.9, 1.5, 2.2),
    factor_powers=(0.65, 0.25),
    noise=9.1e-3,
    refits=2,
    level_pace=4.0,
)
INT6 = NumberFormat(
    name="int6",
    bits=6,
    levels=even_levels(6),
    scale_trials=(0.0, -1.0, 0.5, -2.0),
    factor_powers=(0.65, 0.25),
    noise=5.8e-4,
    level_pace=2.0,
)
INT8 = NumberFormat(
    name="int8", bits=8, levels=even_levels(8), scale_trials=(-1.0,), factor_powers=(0.5, 0.5), noise=3.9e-5, refits=0
)
# These levels lie closer together near 0, where most weights are. They span at most 128, which AVX2 multiplies faster.
UNEVEN3 = NumberFormat(
    name="uneven3",
    bits=3,
    levels=(-74, -45, -27, -13, 0, 15, 31, 54),
    scale_trials=(4.0, 16.0, -4.0, 8.0, 24.0, -8.0),
    factor_powers=(0.65, 0.25),
    noise=2.9e-2,
    level_pace=6.0,
)
UNEVEN4 = NumberFormat(
    name="uneven4",
    bits=4,
    levels=(-69, -53, -41, -32, -25, -18, -12, -6, 0, 6, 12, 19, 26, 35, 45, 59),
    scale_trials=(0.0, 4.0, -4.0, 8.0, -8.0, 12.0),
    factor_powers=(0.65, 0.25),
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
    scale_trials=(0.0, -2.0, 2.0, -4.0, -7.0, -10.0),
    factor_powers=(0.65, 0.25),
    noise=1.8e-3,
    level_pace=3.0,
)

OWN_FORMATS = (UNEVEN3, INT4, UNEVEN4, UNEVEN5, INT6, INT8)

# llama.cpp's types, under its names for them.
Q4_0 = replace(INT4, name="q4_0", group_size=32, noise=7.2e-3)
IQ4_NL = NumberFormat(
    name="iq4_nl",
    bits=4,
    levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    scale_trials=(0.0, 7.0, -7.0, 14.0, -14.0, 22.0, -22.0),
    factor_powers=(0.65, 0.25),
    noise=5.9e-3,
    level_pace=4.0,
    group_size=32,
)
Q5_0 = NumberFormat(
    name="q5_0",
    bits=5,
    levels=even_levels(5),
    scale_trials=(0.0, -1.0, -0.5, 0.4, -1.5, 0.9),
    factor_powers=(0.65, 0.25),
    noise=1.8e-3,
    level_pace=3.0,
    group_size=32,
)
Q8_0 = replace(INT8, name="q8_0", group_size=32, noise=3.1e-5)
IQ4_XS = replace(IQ4_NL, name="iq4_xs", superblock_bytes=8, noise=6.1e-3)
Q6_K = replace(INT6, name="q6_k", group_size=32, superblock_bytes=18, noise=5.1e-4)

# For vLLM, one of whose kernels takes no negative scale.
INT4_POSITIVE = replace(INT4, name="int4-positive", positive_scales=True, noise=1.0e-2)
INT8_POSITIVE = replace(INT8, name="int8-positive", positive_scales=True, scale_trials=(0.0,))

# For ONNX Runtime's fastest product, which takes one scale a row. Without VNNI, levels beyond 64 can overflow in it.
# It rounds all its inputs with one scale, so the factors even those out more than the weights.
INT8_ROWS = replace(INT8, name="int8-rows", row_limit=64, factor_powers=(0.3, 0.75), noise=3.0e-4)

EXPORT_FORMATS = (Q4_0, IQ4_NL, IQ4_XS, Q5_0, Q6_K, Q8_0, INT4_POSITIVE, INT8_POSITIVE, INT8_ROWS)
FORMATS = {row.name: row for row in (*OWN_FORMATS, *EXPORT_FORMATS)}
# What the settings `bits` and `table_bits` choose for our own runtime: the first row of each width.
BY_BITS = {row.bits: row for row in reversed(OWN_FORMATS)}
