"""Keep the precision of a model in which a few channels are far larger than the rest.

A strip of inputs is rounded to 8 bits of its largest, so beside a loud channel the others become 0. Such a matrix is
multiplied once for each band of loudness, with the other columns' factors at 0, and the products are added up.
"""

import numpy as np

from tensorbit.dtypes import decode

LOUD = 32  # times the median channel. The loudest in SmolLM2-135M is at 14.
BAND = 8  # the ratio of a band's loudest channel to its quietest
LARGE_KEY_BIAS = 16  # from here on, bf16 has steps of 1/8 or more, and a key varies by about 1


def is_loud(gains: np.ndarray) -> bool:
    """Return whether some channel's gain is far above the median."""
    return bool(_loudness(gains).max() > LOUD)


def _loudness(gains: np.ndarray) -> np.ndarray:
    sizes = np.nan_to_num(np.abs(gains.astype(np.float64)), posinf=0)
    return sizes / np.median(sizes[sizes > 0]) if sizes.any() else sizes


def banded_factors(factors: np.ndarray, norm_gains: np.ndarray) -> list[np.ndarray]:
    """Split the bf16 factors of a matrix that follows a norm into one array for each band. Most matrices have one."""
    width = len(norm_gains)
    gains = norm_gains * decode(factors[:width], "bf16")
    if not (is_loud(norm_gains) and is_loud(gains)):
        return [factors]
    bands = np.zeros(len(factors), int)
    bands[:width] = np.log(np.maximum(_loudness(gains), 1)) // np.log(BAND)
    return [np.where(bands == band, factors, np.zeros_like(factors)) for band in np.unique(bands)]
