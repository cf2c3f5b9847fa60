"""Text that the model writes itself: prose from its start token, and chats if it has a template."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit.artifacts import digest
from tensorbit.data.own_chats import ChatWriter
from tensorbit.errors import TensorbitError
from tensorbit.models import residency
from tensorbit.models.batch_generation import BatchRow, SampleToken, generate_batch
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.pattern import ceil_div
from tensorbit.progress import Progress, duration, say, size

STREAM_RATE = 1e9  # bytes a second at which weights that do not fit are read, again for every token
MAX_STREAM_SECONDS = 1800
PROSE = "prose"
QUESTIONS = "questions"
REQUESTS = "requests"
CHAT_SHARES = {QUESTIONS: 0.53, REQUESTS: 0.33}  # the rest is prose, which chats alone would harm
CHAT_PIECE_TOKENS = 32768


class Piece(NamedTuple):
    """Windows of one kind that are sampled together, with a seed of their own."""

    kind: str
    windows: int


def require_feasible(network: Network, count: int, length: int, setting: str) -> None:
    """Refuse to sample from a model whose weights would be read from disk for every token, if that takes too long."""
    weights = residency.weight_bytes(network)
    batches = ceil_div(count, residency.batch_rows(network, length))
    seconds = batches * length * weights / STREAM_RATE
    if seconds > MAX_STREAM_SECONDS and not residency.fits(network):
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
    keep: Callable[[list[Tensor]], object] | None = None,
) -> Tensor:
    """Sample `count` windows of `length` tokens, a piece at a time.

    After each piece, `keep` is called with all pieces so far. Given those as `done`, a later call goes on from there.
    """
    require_feasible(network, count, length, role)
    if residency.fits(network):
        residency.load_whole(network)
    else:
        network.load_on_demand()
    vocabulary = Vocabulary(network.store)
    pieces = list(_plan_pieces(network, vocabulary, count, length))
    sampled = _as_planned(done, pieces)
    kept_windows = sum(map(len, sampled))
    if kept_windows:
        say(f"sample {role} text: keeping {kept_windows} of {count} windows.")
    progress = Progress(f"sample {role} text", count * length, kept_windows * length)
    for index, piece in enumerate(pieces[len(sampled) :], len(sampled)):
        piece_seed = int(digest([seed, index])[:15], 16)
        if piece.kind == PROSE:
            windows = [[vocabulary.start] for _ in range(piece.windows)]
            rows = [_write_prose(window, length) for window in windows]
            on_step = partial(progress.advance, piece.windows)
            generate_batch(network, [vocabulary.start], rows, length, piece_seed, on_step)
        else:
            writer = ChatWriter(network, vocabulary, length, piece_seed, progress.advance)
            windows = writer.windows(piece.windows, brief=piece.kind == QUESTIONS)
        sampled.append(torch.tensor(windows))
        if keep:
            keep(sampled)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return torch.cat(sampled)[order]


def _plan_pieces(network: Network, vocabulary: Vocabulary, count: int, length: int) -> Iterator[Piece]:
    """Share the windows among the kinds of text, and split each kind evenly into pieces."""
    totals = {}
    if vocabulary.turn:
        totals = {kind: round(share * count) for kind, share in CHAT_SHARES.items()}
    totals[PROSE] = count - sum(totals.values())
    for kind, total in totals.items():
        max_windows = residency.batch_rows(network, length) if kind == PROSE else max(1, CHAT_PIECE_TOKENS // length)
        pieces = ceil_div(total, max_windows)
        for index in range(pieces):
            yield Piece(kind, (total + index) // pieces)


def _as_planned(done: Sequence[Tensor], pieces: list[Piece]) -> list[Tensor]:
    """The finished pieces, up to the first of another size. A run that began on another device has other batches."""
    kept = []
    for windows, piece in zip(done, pieces, strict=False):
        if len(windows) != piece.windows:
            break
        kept.append(windows)
    return kept


def _write_prose(window: list[int], length: int) -> BatchRow:
    while len(window) < length:
        token = yield SampleToken(1.0)
        window.append(token)
        yield token
