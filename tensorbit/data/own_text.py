"""Text that the model writes itself: prose from its start token, and chats if it has a template."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tensorbit.artifacts import digest
from tensorbit.data.own_chats import ChatWriter
from tensorbit.errors import TensorbitError
from tensorbit.models import residency
from tensorbit.models.batch_generation import BatchRow, SampleToken, generate_batch
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.progress import Progress, duration, size

STREAM_RATE = 1e9  # bytes a second at which weights that do not fit are read, again for every token
PATIENCE = 1800  # seconds
PROSE, QUESTIONS, REQUESTS = "prose", "questions", "requests"
CHAT_SHARES = {QUESTIONS: 0.53, REQUESTS: 0.33}  # the rest is prose, which chats alone would harm
CHAT_PIECE = 32768  # tokens


def require_feasible(network: Network, count: int, length: int, setting: str) -> None:
    weights = residency.weight_bytes(network)
    seconds = -(-count // residency.batch_rows(network, length)) * length * weights / STREAM_RATE
    if seconds > PATIENCE and not residency.fits(network):
        raise TensorbitError(
            f"The model's {size(weights)} do not fit in memory, so sampling text from it would "
            f"take about {duration(seconds)}. Set `{setting}` to a text file."
        )


def sample_windows(
    network: Network,
    count: int,
    length: int,
    seed: int,
    role: str,
    done: Sequence[Tensor] = (),
    keep: Callable[[list[Tensor]], object] = id,
) -> Tensor:
    """Works in pieces that each have their own seed. `keep` is shown those so far, and `done` goes on from them."""
    require_feasible(network, count, length, role)
    residency.load_whole(network) if residency.fits(network) else network.load_on_demand()
    vocabulary, pieces = Vocabulary(network.store), list(done)
    progress = Progress(f"sample {role} text", count * length, sum(map(Tensor.numel, done)))
    for index, (kind, rows) in list(enumerate(_pieces(network, vocabulary, count, length)))[len(done) :]:
        own_seed = int(digest([seed, index])[:15], 16)
        if kind == PROSE:
            windows = [[vocabulary.start] for _ in range(rows)]
            scripts = [_prose(window, length) for window in windows]
            generate_batch(network, [vocabulary.start], scripts, length, own_seed, partial(progress.advance, rows))
        else:
            writer = ChatWriter(network, vocabulary, length, own_seed, lambda rows: progress.advance(rows * length))
            windows = writer.windows(rows, brief=kind == QUESTIONS)
        pieces.append(torch.tensor(windows))
        keep(pieces)
    return torch.cat(pieces)[torch.randperm(count, generator=torch.Generator().manual_seed(seed))]


def _pieces(network: Network, vocabulary: Vocabulary, count: int, length: int) -> Iterator[tuple[str, int]]:
    counts = {kind: round(share * count) for kind, share in CHAT_SHARES.items()} if vocabulary.turn else {}
    for kind, total in (counts | {PROSE: count - sum(counts.values())}).items():
        most = residency.batch_rows(network, length) if kind == PROSE else max(1, CHAT_PIECE // length)
        parts = -(-total // most)
        yield from ((kind, (total + part) // parts) for part in range(parts))


def _prose(window: list[int], length: int) -> BatchRow:
    while len(window) < length:
        window.append((yield SampleToken(1.0)))
        yield window[-1]
