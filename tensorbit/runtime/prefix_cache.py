"""The KV caches of finished generations, from which later ones copy the start that they share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorbit.models.vocabulary import shared_prefix
from tensorbit.runtime.engine import Engine, KVCache
from tensorbit.runtime.generation import Client, Generation


class _Donor(NamedTuple):
    cache: KVCache
    client: Client
    prompt_tokens: int

    @classmethod
    def of(cls, generation: Generation) -> "_Donor":
        assert generation.cache
        return cls(generation.cache, generation.client, len(generation.prompt))

    def lends(self, generation: Generation) -> int:
        """How many tokens. A stranger gets only a whole prompt or a whole answer that it has sent itself.

        Were it lent less than that, it could read a prompt token by token from the time that its guesses take.
        """
        shared = len(shared_prefix([generation.tokens, self.cache.tokens]))
        if generation.client != self.client:
            if generation.client.key or self.client.key or shared < self.prompt_tokens:
                return 0
            if shared < len(self.cache.tokens):
                shared = self.prompt_tokens
        return self.cache.reusable_prefix(min(shared, generation.first_logits))


class PrefixCache:
    def __init__(self, engine: Engine, max_entries: int) -> None:
        self.engine = engine
        self.max_entries = max_entries
        self.entries: list[_Donor] = []  # the least recently used first

    def allocate(self, generation: Generation, running: Sequence[Generation] = (), max_bytes: float = math.inf) -> None:
        """Give a generation its cache, with the longest prefix that a kept or a `running` one can lend.

        The entries that are still kept afterwards take at most `max_bytes`.
        """
        lent = [(donor, donor.lends(generation)) for donor in (*self.entries, *map(_Donor.of, running))]
        best, count = max(lent, key=lambda offer: offer[1], default=(None, 0))
        self.entries.sort(key=lambda entry: entry is best)  # it is now the most recently used
        while sum(entry.cache.size for entry in self.entries) > max_bytes:
            del self.entries[0]
        generation.cache = self.engine.cache(generation.capacity, best.cache if best else None, count)
        own_counts = [tokens for donor, tokens in lent if donor.client == generation.client]
        generation.statistics.cached_tokens = max(own_counts, default=0)

    def release(self, generation: Generation) -> None:
        """Take a generation's cache back, and keep it in place of any entry of its key that is a prefix of it."""
        if generation.cache and generation.cache.tokens and not generation.error:
            newest = _Donor.of(generation)
            others = [entry for entry in self.entries if not _replaces(newest, entry)]
            self.entries = [*others, newest][-self.max_entries :]
        generation.cache = None


def _replaces(newer: _Donor, older: _Donor) -> bool:
    tokens = older.cache.tokens
    return newer.client.key == older.client.key and newer.cache.tokens[: len(tokens)] == tokens
