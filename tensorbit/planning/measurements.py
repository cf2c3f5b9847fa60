"""What compressing each matrix costs, and the KL divergence that follows from that for any form."""

from tensorbit.number_formats import UNEVEN4
from tensorbit.planning.form import Form
from tensorbit.records import Record

TRIAL_FORMAT = UNEVEN4
# A run loses these shares of what the trials lose: it solves with more care, and each layer repairs those before it.
LEFT_OF_ROUNDING = 0.76
LEFT_OF_ROUNDING_A_TABLE = 0.95
LEFT_OF_PRUNING = 0.72
PRUNED_NOISE = 0.7  # what rounding costs a pruned matrix, beside a dense one: it has fewer weights, and larger ones


class Harm(Record):
    """In nats of the KL divergence that the evaluate stage reports."""

    rounding: float  # to TRIAL_FORMAT
    pruning: float = 0.0
    is_table: bool = False

    def of(self, form: Form) -> float:
        rounding = 0.0
        if form.number_format:
            rounding = self.rounding * form.number_format.noise / TRIAL_FORMAT.noise
        rounding *= LEFT_OF_ROUNDING_A_TABLE if self.is_table else LEFT_OF_ROUNDING
        if form.pattern is None:
            return rounding
        return LEFT_OF_PRUNING * self.pruning + PRUNED_NOISE * rounding


class Measurements(Record):
    """measurements.json"""

    harm: dict[str, Harm]  # of each matrix by its key, and of each table
    tied: list[str]  # tensors that only repeat another, and take no space
