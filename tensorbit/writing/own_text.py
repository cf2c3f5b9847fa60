"""Text that the model writes itself: prose from its start token or an opening, and chats if it has a template."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorbit.artifacts import digest
from tensorbit.data.broad_text import OWN_SHARE, broad_windows, calibration_openings, shipped_windows
from tensorbit.data.samples import Samples
from tensorbit.errors import TensorbitError, warn
from tensorbit.models import residency
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.pattern import ceil_div
from tensorbit.progress import Progress, duration, say, size
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.scripted import Script, run_in_lockstep
from tensorbit.writing.own_chats import ChatWriter

STREAM_RATE = 1e9  # bytes a second at which weights that do not fit are read, again for every token
MAX_STREAM_SECONDS = 1800
PLAIN_SAMPLING = Sampling(temperature=1.0)
PROSE = "prose"
QUESTIONS = "questions"
REQUESTS = "requests"
# The shares of the windows that are chats of each kind. The rest is prose, as is all from a model with no template.
MIXED = {QUESTIONS: 0.35, REQUESTS: 0.25}
ONLY_QUESTIONS = {QUESTIONS: 1.0}
ONLY_REQUESTS = {REQUESTS: 1.0}
CHAT_PIECE_TOKENS = 32768
MOST_SHIPPED_SHARE = 0.5  # of the windows for distillation


class Piece(NamedTuple):
    """Windows of one kind that are sampled together, with a seed of their own."""

    kind: str
    windows: int


def _streaming_seconds(network: Network, count: int, length: int) -> float:
    batches = ceil_div(count, residency.batch_rows(network, length))
    return batches * length * residency.weight_bytes(network) / STREAM_RATE


def is_feasible(network: Network, count: int, length: int) -> bool:
    """Not if the model's weights would be read from disk for every token, and that takes too long."""
    return _streaming_seconds(network, count, length) <= MAX_STREAM_SECONDS or residency.fits(network)


def require_feasible(network: Network, count: int, length: int, setting: str) -> None:
    if not is_feasible(network, count, length):
        raise TensorbitError(
            f"The model's {size(residency.weight_bytes(network))} do not fit in memory, so sampling text from it "
            f"would take about {duration(_streaming_seconds(network, count, length))}. Set `{setting}` to a text file."
        )


def sample_windows(
    network: Network,
    count: int,
    length: int,
    seed: int,
    role: str,
    chat_shares: Mapping[str, float] = MIXED,
    done: Sequence[Tensor] = (),
    keep: Callable[[list[Tensor]], object] | None = None,
    openings: Sequence[str] = ("",),
) -> Tensor:
    """Sample `count` windows of `length` tokens, a piece at a time. Prose goes on from one of the `openings`.

    After each piece, `keep` is called with all pieces so far. Given those as `done`, a later call goes on from there.
    """
    if residency.fits(network):
        residency.load_whole(network)
    else:
        network.load_on_demand()
    vocabulary = Vocabulary(network.store)
    pieces = list(_plan_pieces(network, vocabulary, count, length, chat_shares))
    sampled = _as_planned(done, pieces)
    kept_windows = sum(map(len, sampled))
    if kept_windows:
        say(f"sample {role} text: keeping {kept_windows} of {count} windows.")
    progress = Progress(f"sample {role} text", count * length, kept_windows * length)
    for index, piece in enumerate(pieces[len(sampled) :], len(sampled)):
        piece_seed = int(digest([seed, index])[:15], 16)
        if piece.kind == PROSE:
            chosen = random.Random(piece_seed).choices(openings, k=piece.windows)
            windows = [[vocabulary.start, *vocabulary.encode(text, special=False)][: length // 2] for text in chosen]
            scripts = [_write_prose(window, length) for window in windows]
            run_in_lockstep(network, scripts, length, piece_seed, partial(progress.advance, piece.windows))
        else:
            writer = ChatWriter(network, vocabulary, length, piece_seed, progress.advance)
            windows = writer.windows(piece.windows, brief=piece.kind == QUESTIONS)
        sampled.append(torch.tensor(windows))
        if keep:
            keep(sampled)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return torch.cat(sampled)[order]


def default_windows(
    network: Network,
    count: int,
    length: int,
    seed: int,
    role: str,
    done: Sequence[Tensor] = (),
    keep: Callable[[list[Tensor]], object] | None = None,
) -> Samples:
    """The broad text, with the model's own share of it unless that would take too long."""

    def sample(windows: int) -> np.ndarray:
        return sample_windows(network, windows, length, seed, role, ONLY_REQUESTS, done, keep).numpy()

    can_sample = is_feasible(network, round(OWN_SHARE * count), length)
    if not can_sample:
        warn(f"The model does not fit in memory, so the {role} text has none of its own writing.")
    samples = broad_windows(Vocabulary(network.store), role, count, length, sample if can_sample else None)
    if not len(samples.values):
        raise TensorbitError(f"The default text has no window of {length} tokens. Set `{role}` to a text file.")
    return samples


def distillation_windows(
    network: Network,
    count: int,
    length: int,
    seed: int,
    role: str,
    done: Sequence[Tensor] = (),
    keep: Callable[[list[Tensor]], object] | None = None,
) -> Samples:
    """Training needs more than the broad text has. So the model chats, and continues that text's openings anew."""
    by_kind = shipped_windows(Vocabulary(network.store), "calibration", int(MOST_SHIPPED_SHARE * count), length)
    shipped = [window for windows in by_kind.values() for window in windows]
    own = sample_windows(network, count - len(shipped), length, seed, role, MIXED, done, keep, calibration_openings())
    return Samples(np.array([*shipped, *own.numpy()], np.int64))


def _plan_pieces(
    network: Network, vocabulary: Vocabulary, count: int, length: int, chat_shares: Mapping[str, float]
) -> Iterator[Piece]:
    """Share the windows among the kinds of text, and split each kind evenly into pieces."""
    totals = {}
    if vocabulary.turn:
        totals = {kind: round(share * count) for kind, share in chat_shares.items()}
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


def _write_prose(window: list[int], length: int) -> Script:
    yield from window
    while len(window) < length:
        token = yield PLAIN_SAMPLING
        window.append(token)
        yield token
