"""The caches of finished generations, from which later ones copy the start that they share."""

from collections.abc import Sequence

from tensorbit.models.vocabulary import shared_prefix
from tensorbit.runtime.engine import Cache, Engine
from tensorbit.runtime.generation import Generation


class Shelf:
    def __init__(self, engine: Engine, most: int) -> None:
        self.engine, self.most, self.caches = engine, most, list[Cache]()  # the least recently used first

    def start(self, generation: Generation, running: Sequence[Cache] = (), room: float = float("inf")) -> None:
        """Give a generation its cache. What stays on the shelf then takes at most `room` bytes."""
        usable = generation.tokens[: generation.first_wanted]
        offers = [
            (cache.lends(len(shared_prefix([usable, cache.tokens]))), cache) for cache in (*self.caches, *running)
        ]
        count, donor = max(offers, key=lambda offer: offer[0], default=(0, None))
        self.caches.sort(key=lambda cache: cache is donor)
        while sum(cache.size for cache in self.caches) > room:
            del self.caches[0]
        generation.cache = self.engine.cache(generation.capacity, donor, count)
        generation.statistics.cached_tokens = count

    def finish(self, generation: Generation) -> None:
        cache, generation.cache = generation.cache, None
        if cache and cache.tokens and not generation.error:
            others = [other for other in self.caches if other.tokens != cache.tokens[: len(other.tokens)]]
            self.caches = [*others, cache][-self.most :]
