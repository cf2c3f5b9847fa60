"""Fit the codebooks of uneven levels, and measure each number format's noise. Neither takes a model's weights.

The weights are drawn from Student's t with 20 degrees of freedom: a bell with slightly heavy tails.
"""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.common import print_table
from tensorbit.compress.quantize import quantize
from tensorbit.number_formats import FORMATS, OWN_FORMATS, NumberFormat

ROUNDS = 30


def sample_weights(rows: int = 256) -> torch.Tensor:
    weights = torch.from_numpy(np.random.default_rng(0).standard_t(20, (rows, 1024))).float()
    return weights / weights.std()


def noise(number_format: NumberFormat, weights: torch.Tensor) -> float:
    return quantize(weights, number_format).losses.sum().item() / weights.numel()


def refitted(number_format: NumberFormat, weights: torch.Tensor) -> NumberFormat:
    """Lloyd's algorithm: move each level to the best value for the weights that take it. 0 and both ends stay."""
    for _ in range(ROUNDS):
        rounded = quantize(weights, number_format).quantized
        scales = torch.from_numpy(rounded.scales.repeat(number_format.group_size, 1))
        levels = []
        for level in number_format.levels:
            taken = torch.from_numpy(rounded.levels == level)
            best = (weights * scales)[taken].sum() / scales[taken].square().sum()
            levels.append(
                level if level in (number_format.levels[0], 0, number_format.levels[-1]) else round(best.item())
            )
        number_format = replace(number_format, levels=tuple(levels))
    return number_format


def main() -> None:
    weights = sample_weights()
    rows = []
    for number_format in FORMATS.values():
        is_fixed = number_format.even or number_format not in OWN_FORMATS
        fitted = number_format if is_fixed else refitted(number_format, weights)
        levels = "fixed" if is_fixed else fitted.levels
        rows.append((fitted.name, f"{noise(number_format, weights):.3g}", f"{noise(fitted, weights):.3g}", levels))
    print_table(("Format", "Noise", "After another fit", "Levels of that fit"), rows)


if __name__ == "__main__":
    main()
