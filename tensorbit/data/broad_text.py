"""The default text: passages of many kinds that come with Tensorbit, and some text that the model writes itself.

Making up for errors gains only on the kinds of text that calibration has seen. SmolLM2-1.7B-Instruct wrote the
passages, each from a short opening, so what they say is made up. `python -m benchmarks.broad_text` writes them.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorbit.data.samples import Samples
from tensorbit.data.spread import spread
from tensorbit.data.windows import whole_windows
from tensorbit.models.vocabulary import Vocabulary

PASSAGES_FILE = Path(__file__).with_name("broad_text.jsonl")
OWN_SHARE = 1 / 8  # of the windows, which keeps what is particular to a model, such as its language or its chats
SHARES = {"prose": 0.54, "code": 0.16, "manuals": 0.16, "mathematics": 0.05, "languages": 0.09}  # of the others
CHATS = "chats"
OWN_PROSE = "own prose"


class Passage(NamedTuple):
    role: str  # "calibration" or "evaluation", which have no passage in common
    kind: str
    opening: str
    continuation: str


def read_passages() -> list[Passage]:
    with PASSAGES_FILE.open(encoding="utf-8") as lines:
        return [Passage(**json.loads(line)) for line in lines]


def calibration_openings() -> list[str]:
    return [passage.opening for passage in read_passages() if passage.role == "calibration"]


def broad_windows(
    vocabulary: Vocabulary, role: str, count: int, length: int, sample: Callable[[int], np.ndarray] | None
) -> Samples:
    """`sample` has the model write so many windows. It writes its share, and any that the passages cannot fill."""
    own_share = round(OWN_SHARE * count) if sample else 0
    by_kind = shipped_windows(vocabulary, role, count - own_share, length)
    missing = count - sum(map(len, by_kind.values()))
    if sample and missing:
        by_kind[CHATS if vocabulary.turn else OWN_PROSE] = list(sample(missing))
    kinds = [kind for kind, windows in by_kind.items() for _ in windows]
    return Samples(np.array([window for windows in by_kind.values() for window in windows], np.int64), kinds=kinds)


def shipped_windows(vocabulary: Vocabulary, role: str, count: int, length: int) -> dict[str, list[np.ndarray]]:
    """Up to `count` windows, spread over each kind's passages."""
    texts = defaultdict(list)
    for passage in read_passages():
        if passage.role == role:
            texts[passage.kind].append(passage.opening + passage.continuation)
    supply = {kind: whole_windows("\n\n".join(passages), vocabulary, length) for kind, passages in texts.items()}
    taken = dict.fromkeys(texts, 0)
    for _ in range(min(count, sum(map(len, supply.values())))):
        open_kinds = [kind for kind in texts if taken[kind] < len(supply[kind])]
        taken[max(open_kinds, key=lambda kind: SHARES[kind] / (taken[kind] + 0.5))] += 1  # Sainte-Laguë's rule
    return {kind: spread(supply[kind], taken[kind]) for kind in texts}
