"""What compressing each matrix costs, and the KL divergence that follows from that for any form."""

import statistics

from tensorbit.number_formats import FORMATS
from tensorbit.planning.form import Form
from tensorbit.records import Record

# The trials leave out how errors add up across tokens and layers. A run loses this much more than they foretell.
ROUNDING_OVER_TRIAL = 1.2
PRUNED_NOISE = 0.7  # what rounding costs a pruned matrix, beside a dense one: it has fewer weights, and larger ones


class Harm(Record):
    """In nats of the KL divergence that the evaluate stage reports."""

    rounding: dict[str, float]  # by the name of each number format that the target has for it
    pruning: float = 0.0

    def of(self, form: Form) -> float:
        rounding = ROUNDING_OVER_TRIAL * self.rounding[form.number_format.name] if form.number_format else 0.0
        if form.pattern is None:
            return rounding
        return self.pruning + PRUNED_NOISE * rounding

    @property
    def sensitivity(self) -> float:
        """The harm for each unit of a format's noise."""
        return statistics.median(harm / FORMATS[name].noise for name, harm in self.rounding.items())

    def plus(self, other: "Harm") -> "Harm":
        rounding = {name: harm + other.rounding[name] for name, harm in self.rounding.items()}
        return Harm(rounding=rounding, pruning=self.pruning + other.pruning)

    def times(self, factor: float) -> "Harm":
        rounding = {name: factor * harm for name, harm in self.rounding.items()}
        return Harm(rounding=rounding, pruning=factor * self.pruning)

    @classmethod
    def by_noise(cls, sensitivity: float, pruning: float = 0.0) -> "Harm":
        """For a matrix that was not tried: each format does harm in proportion to its noise."""
        return cls(rounding={name: sensitivity * row.noise for name, row in FORMATS.items()}, pruning=pruning)


class Measurements(Record):
    """measurements.json"""

    harm: dict[str, Harm]  # of each matrix by its key, and of each table
    tied: list[str]  # tensors that only repeat another, and take no space
