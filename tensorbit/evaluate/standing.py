"""How our files stand against their peers, in plain sentences. All were judged on the same stretches of text."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorbit.evaluate.results import Contender, Stretch

SAME_SIZE = 0.01  # a share of the peer's
CLEAR = 2  # standard errors


class Estimate(NamedTuple):
    mean: float
    error: float | None  # its standard error, which a single stretch does not give


class Statement(NamedTuple):
    """It follows the names, as in "4.5bpw against Q4_K_M: ", and holds no text of the user's."""

    ours: str
    peer: str
    text: str
    loses: bool  # whether ours is worse in anything


def kinds_of(contender: Contender) -> list[str]:
    return list(dict.fromkeys(stretch.kind for stretch in contender.stretches if stretch.kind))


def mean_of(stretches: Sequence[Stretch], kind: str | None = None) -> Estimate:
    """Over the tokens of one kind of text, or of all."""
    chosen = [stretch for stretch in stretches if kind in (None, stretch.kind)]
    values = np.array([stretch.kl_divergence for stretch in chosen])
    shares = np.array([stretch.tokens for stretch in chosen]) / sum(stretch.tokens for stretch in chosen)
    mean = float(shares @ values)
    if len(chosen) < 2:
        return Estimate(mean, None)
    variance = np.square(shares * (values - mean)).sum() * len(chosen) / (len(chosen) - 1)
    return Estimate(mean, math.sqrt(variance))


def statements(contenders: Sequence[Contender]) -> list[Statement]:
    """Each peer meets the nearest of our files in size, and any other that it beats with no more bytes."""
    ours = sorted((one for one in contenders if one.is_ours), key=lambda one: one.file_bytes)
    found = []
    for peer in (one for one in contenders if not one.is_ours):
        nearest = min(ours, key=lambda one: abs(math.log(one.file_bytes / peer.file_bytes)))
        for one in ours:
            is_beaten = peer.file_bytes <= one.file_bytes and peer.kl_divergence < one.kl_divergence
            if one is nearest or is_beaten:
                found.append(_statement(one, peer, _at_its_size(ours, peer) if one is nearest else ""))
    return found


def _statement(ours: Contender, peer: Contender, sequel: str) -> Statement:
    worse = not ours.kl_divergence <= peer.kl_divergence  # NaN is worse too
    quality = f"{'loses, with' if worse else 'has'} {_change(ours.kl_divergence, peer.kl_divergence)} KL divergence"
    sentences = [f"ours {_size_phrase(ours, peer)}, and {quality}{_noise_phrase(ours, peer)}."]
    losses = [] if worse else list(_losses_by_kind(ours, peer))
    if ours.kept is not None and peer.kept is not None and ours.kept < peer.kept:
        losses.append(f"right answers kept ({ours.kept:.1%} against {peer.kept:.1%})")
    if losses:
        sentences.append(f"Ours loses on {', and on '.join(losses)}.")
    if sequel:
        sentences.append(sequel)
    return Statement(ours.name, peer.name, " ".join(sentences), loses=worse or bool(losses))


def _losses_by_kind(ours: Contender, peer: Contender) -> Iterator[str]:
    for kind in kinds_of(ours):
        own = mean_of(ours.stretches, kind).mean
        theirs = mean_of(peer.stretches, kind).mean
        if own > theirs:
            yield f"{kind} ({own:.3g} against {theirs:.3g}{_noise_phrase(ours, peer, kind)})"


def _size_phrase(ours: Contender, peer: Contender) -> str:
    change = ours.file_bytes / peer.file_bytes - 1
    if abs(change) <= SAME_SIZE:
        return "has the same size"
    return f"is {abs(change):.0%} {'larger' if change > 0 else 'smaller'}"


def _change(own: float, theirs: float) -> str:
    """Goes before a noun, as in "30% less" or "2.5 times the"."""
    ratio = own / theirs if theirs > 0 else math.inf
    if own == theirs:
        return "the same"
    if ratio < 2:
        return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'}"
    return f"{ratio:.1f} times the" if ratio < 100 else "far more"


def _noise_phrase(ours: Contender, peer: Contender, kind: str | None = None) -> str:
    """Both find the same stretches hard, so their difference is far less noisy than either figure."""
    differences = [
        own._replace(kl_divergence=own.kl_divergence - theirs.kl_divergence)
        for own, theirs in zip(ours.stretches, peer.stretches, strict=True)
    ]
    mean, error = mean_of(differences, kind)
    return ", which is within the noise" if error is None or abs(mean) < CLEAR * error else ""


def _at_its_size(ours: Sequence[Contender], peer: Contender) -> str:
    """Between two sizes, the logarithm of the KL divergence falls in a nearly straight line."""
    if any(abs(one.file_bytes / peer.file_bytes - 1) <= SAME_SIZE for one in ours):
        return ""
    for smaller, larger in itertools.pairwise(ours):
        if smaller.file_bytes < peer.file_bytes < larger.file_bytes:
            way = (peer.file_bytes - smaller.file_bytes) / (larger.file_bytes - smaller.file_bytes)
            kl = max(smaller.kl_divergence, 0) ** (1 - way) * max(larger.kl_divergence, 0) ** way
            change = _change(kl, peer.kl_divergence)
            return f"At the peer's size, the line between our two nearest files has {change} KL divergence."
    return ""
