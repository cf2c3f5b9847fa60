"""Each way of choosing the weights: what it needs, how it solves a layer, and what it does after a block.

The Snakefile reads this table, so solvers are named here and imported only when one runs.
"""

from dataclasses import dataclass

GRADIENT_TOKENS = 32768  # the most calibration tokens whose gradients are kept
FISHER_TOKENS = 4096  # the most from which the Fisher information is taken
FISHER_SHARE = 4  # it takes one calibration window in this many


def sampled_window_count(count: int, length: int) -> int:
    return max(1, min(count // FISHER_SHARE, FISHER_TOKENS // length))


@dataclass(frozen=True)
class Strategy:
    name: str
    passes: float  # its cost, in forward passes over the calibration windows
    solver: str | None  # a function in `solvers`, from a Problem and a Pattern to Pruned; None uses no data
    gradients: bool = False  # weights each error by the loss's gradient, and refits the block with it
    dense_targets: bool = True  # every layer aims at the dense stream, and not only those that write to it
    restores_energy: bool = True

    @property
    def calibrated(self) -> bool:
        return self.solver is not None


MAGNITUDE = Strategy("magnitude", 0, None)
STRATEGIES = {
    strategy.name: strategy
    for strategy in (
        Strategy("OneShot", 4, "obs_sweep", dense_targets=False, restores_energy=False),
        Strategy("Iterative", 4.5, "admm"),
        Strategy("BlockOBS", 30, "admm", gradients=True),
    )
}


def strategy_of(method: str, name: str | None) -> Strategy:
    """From the two settings, as the original Tensorbit has them."""
    return STRATEGIES[str(name)] if method == "ehap" else MAGNITUDE
