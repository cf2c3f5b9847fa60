"""Choose one option for each item, so that one sum is as low as a budget on another allows."""

import numpy as np

BISECTIONS = 48
PRICES = (1e-30, 1e30)  # the range that is searched, in loss for each unit spent


def best_within(loss: np.ndarray, spend: np.ndarray, budget: float) -> np.ndarray | None:
    """Minimise the total loss, with the total spend within the budget. None if no choice is.

    Both arrays are [items, options]. Returns the index of each item's option.
    Given a price for spending, each item can choose alone. The lowest price that keeps the budget is found by
    bisection, and what is left of the budget then goes to the single changes that gain most.
    """
    low, high = PRICES
    choice = np.lexsort((loss, spend))[:, 0]  # the cheapest options
    if total(spend, choice) > budget:
        return None
    for _ in range(BISECTIONS):
        price = np.sqrt(low * high)
        candidate = (loss + price * spend).argmin(1)
        if total(spend, candidate) <= budget:
            choice = candidate
            high = price
        else:
            low = price
    _spend_the_rest(loss, spend, budget, choice)
    return choice


def total(values: np.ndarray, choice: np.ndarray) -> float:
    return float(_chosen(values, choice).sum())


def _chosen(values: np.ndarray, choice: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, choice[:, None], 1)


def _spend_the_rest(loss: np.ndarray, spend: np.ndarray, budget: float, choice: np.ndarray) -> None:
    while True:
        gain = _chosen(loss, choice) - loss
        extra = spend - _chosen(spend, choice)
        affordable = (gain > 0) & (extra <= budget - total(spend, choice))
        if not affordable.any():
            return
        gain_for_spend = np.where(affordable, gain / np.maximum(extra, 1e-30), 0)
        item, option = np.unravel_index(gain_for_spend.argmax(), loss.shape)
        choice[item] = option
