"""A generation that a script steers, token by token."""

from collections.abc import Callable, Generator, Sequence

import numpy as np

from tensorbit.models.network import Network
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.lockstep import LockstepEngine
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.scheduler import Scheduler, complete_all

# It yields each token that the model is to read, the prompt's first. Or it yields a Sampling, and is sent a token that
# was chosen so. The model reads that one only if the script yields it next.
Script = Generator[int | Sampling, int, None]


class ScriptedGeneration(Generation):
    """It ends with its script, or when the model would read more than `most_tokens`."""

    def __init__(self, script: Script, most_tokens: int, seed: int = 0) -> None:
        self._script = script
        prompt: list[int] = []
        sampling = self._follow(next(script, None), prompt)
        super().__init__(prompt, most_tokens + 1, most_tokens + 1, seed=seed)
        self._await(sampling)

    def _follow(self, request: int | Sampling | None, tokens: list[int]) -> Sampling | None:
        """Add what the script feeds to `tokens`, and return how it wants the next one chosen."""
        while isinstance(request, int):
            tokens.append(request)
            request = next(self._script, None)
        return request

    def _await(self, sampling: Sampling | None) -> None:
        self.sampling = sampling or self.sampling
        self.first_logits = len(self.tokens) - 1
        self.done = sampling is None or len(self.tokens) >= self.capacity

    def _sample(self, logits: np.ndarray) -> None:
        try:
            request = self._script.send(self.sampling.choose(logits, self._random))
        except StopIteration:
            self.done = True
        else:
            self._await(self._follow(request, self.tokens))


def run_in_lockstep(
    network: Network,
    scripts: Sequence[Script],
    most_tokens: int,
    seed: int = 0,
    after_step: Callable[[], object] | None = None,
) -> None:
    """Run scripts as one batch of a loaded network."""
    generations = [ScriptedGeneration(script, most_tokens, seed + index) for index, script in enumerate(scripts)]
    complete_all(Scheduler(LockstepEngine(network)), generations, after_step)
