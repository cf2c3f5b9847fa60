"""A quick reading of decoding speed, the same for a dense and a pruned model."""

import time

from tensorbit.runtime.model import Model
from tensorbit.runtime.sampler import Sampling

TOKENS, SECONDS = 32, 3.0


def decoding_speed(model: Model) -> float:
    began = None
    for _ in model._tokens([0], TOKENS, Sampling(0.0), None, set()):
        began = began or time.monotonic()
        if model.statistics.steps and time.monotonic() - began > SECONDS:
            break
    return model.statistics.tokens_per_second
