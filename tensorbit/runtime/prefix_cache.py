"""The KV caches of finished generations, from which later ones copy the start that they share."""

import math
from collections.abc import Sequence

from tensorbit.models.vocabulary import shared_prefix
from tensorbit.runtime.engine import Engine, KVCache
from tensorbit.runtime.generation import Generation


class PrefixCache:
    def __init__(self, engine: Engine, max_entries: int) -> None:
        self.engine = engine
        self.max_entries = max_entries
        self.entries: list[KVCache] = []  # the least recently used first

    def allocate(self, generation: Generation, running: Sequence[KVCache] = (), max_bytes: float = math.inf) -> None:
        """Give a generation its cache, with the longest prefix that a kept or a `running` one can lend.

        The entries that are still kept afterwards take at most `max_bytes`.
        """
        reusable = generation.tokens[: generation.first_logits]
        donor = None
        count = 0
        for cache in (*self.entries, *running):
            lent = cache.reusable_prefix(len(shared_prefix([reusable, cache.tokens])))
            if donor is None or lent > count:
                donor = cache
                count = lent
        self.entries.sort(key=lambda cache: cache is donor)  # it is now the most recently used
        while sum(cache.size for cache in self.entries) > max_bytes:
            del self.entries[0]
        generation.cache = self.engine.cache(generation.capacity, donor, count)
        generation.statistics.cached_tokens = count

    def release(self, generation: Generation) -> None:
        """Take a generation's cache back, and keep it in place of any entry that is a prefix of it."""
        cache = generation.cache
        generation.cache = None
        if cache and cache.tokens and not generation.error:
            others = [other for other in self.entries if other.tokens != cache.tokens[: len(other.tokens)]]
            self.entries = [*others, cache][-self.max_entries :]
