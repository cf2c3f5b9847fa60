"""The cosines and sines that the compiled step's RoPE reads: one table for each setting that some block has."""

import math

import numpy as np

from tensorbit.formats.blueprint import Blueprint
from tensorbit.formats.families import Rope
from tensorbit.formats.rope import frequencies


class RotaryTable:
    def __init__(self, blueprint: Blueprint, rope: Rope | None, tokens: int) -> None:
        self.width = blueprint.rotated_width(rope)
        self.values = np.zeros((tokens, blueprint.shape.width), np.float32)  # the cosines, and then the sines
        self.short_context = math.inf  # beyond which LongRoPE takes other frequencies
        self._frequencies = np.zeros((2, 0), np.float32)  # of a short text, and of a long one
        self._gain = 1.0
        if rope is None:
            return
        short, self._gain = frequencies(rope, self.width, blueprint.positions)
        long, _ = frequencies(rope, self.width, blueprint.positions, is_long=True)
        self._frequencies = np.stack([short, long])
        if rope["rope_type"] == "longrope":
            self.short_context = rope["original_max_position_embeddings"]

    def fill(self, positions: np.ndarray, is_long: np.ndarray) -> None:
        """For the tokens of one step."""
        angles = positions[:, None].astype(np.float32) * self._frequencies[is_long.astype(int)]
        half = self.width // 2
        self.values[: len(positions), :half] = np.cos(angles) * self._gain
        self.values[: len(positions), half : self.width] = np.sin(angles) * self._gain


def rotary_tables(blueprint: Blueprint, tokens: int) -> list[RotaryTable]:
    """That of each block. Blocks with the same setting share one."""
    by_setting = {str(rope): rope for rope in blueprint.ropes}
    tables = {key: RotaryTable(blueprint, rope, tokens) for key, rope in by_setting.items()}
    return [tables[str(rope)] for rope in blueprint.ropes]
