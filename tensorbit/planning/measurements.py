"""What compressing each matrix costs, and the KL divergence that follows from that for any form."""

from tensorbit.number_formats import UNEVEN4
from tensorbit.planning.form import Form
from tensorbit.records import Record

TRIAL_FORMAT = UNEVEN4
# The trials change each layer alone. In a run, each layer also repairs those before it, which leaves these shares.
LEFT_OF_ROUNDING = 0.8
LEFT_OF_PRUNING = 0.6
PRUNED_NOISE = 0.7  # what rounding costs a pruned matrix, beside a dense one: it has fewer weights, and larger ones


class Harm(Record):
    """In nats of the KL divergence that the evaluate stage reports."""

    rounding: float  # to TRIAL_FORMAT
    pruning: float = 0.0
    repairable: bool = True  # by later layers, which the head is not

    def of(self, form: Form) -> float:
        rounding = 0.0
        if form.number_format:
            rounding = self.rounding * form.number_format.noise / TRIAL_FORMAT.noise
        if self.repairable:
            rounding *= LEFT_OF_ROUNDING
        if form.pattern is None:
            return rounding
        return LEFT_OF_PRUNING * self.pruning + PRUNED_NOISE * rounding


class Measurements(Record):
    """measurements.json"""

    harm: dict[str, Harm]  # of each matrix by its key, and of each table
    tied: list[str]  # tensors that only repeat another, and take no space
