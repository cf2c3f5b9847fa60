"""Mark the answers to the probes, and count them."""

from dataclasses import dataclass
from typing import Any

from tensorbit.data.probes import words

RUN, REPEATED = 4, 0.4  # a loop is an answer in which over this share of the runs of four words repeat


def is_right(text: str, answers: list[str]) -> bool:
    """Whether one of the answers appears as whole words. Scripts without spaces, and signs, match anywhere."""
    for answer in answers:
        spaced = words(answer) and max(words(answer)) < "\u0e00"
        if f" {words(answer)} " in f" {words(text)} " if spaced else answer in text:
            return True
    return False


def loops(text: str) -> bool:
    parts = text.split()
    runs = [tuple(parts[start : start + RUN]) for start in range(len(parts) - RUN + 1)]
    return len(runs) - len(set(runs)) > REPEATED * len(runs)


@dataclass(frozen=True)
class Marked:
    text: str
    right: bool
    ended: bool
    loops: bool

    @classmethod
    def of(cls, answer: dict[str, Any]) -> "Marked":
        text, question = answer["text"], bool(answer["answers"])  # a question's answer is cut too short to judge more
        return cls(
            text, is_right(text, answer["answers"]), not question and answer["ended"], not question and loops(text)
        )


@dataclass(frozen=True)
class Pair:
    prompt: str
    answers: list[str]
    dense: Marked
    compressed: Marked

    @property
    def change(self) -> str:
        dense, ours = self.dense, self.compressed
        if dense.right or ours.right:
            return "kept" if dense.right == ours.right else "lost" if dense.right else "gained"
        if self.answers:
            return "both wrong"
        return "loops" if ours.loops else "ends" if ours.ended else "runs on"


def pair_up(dense: dict[str, Any], compressed: dict[str, Any]) -> list[Pair]:
    """Empty if either model skipped the probes."""
    if "skipped" in dense | compressed:
        return []
    both = zip(dense["answers"], compressed["answers"], strict=True)
    return [Pair(a["prompt"], a["answers"], Marked.of(a), Marked.of(b)) for a, b in both]


def count(pairs: list[Pair]) -> dict[str, Any]:
    """`kept` is the share of the dense model's right answers that are still right, or None if it has none."""
    questions = sum(bool(pair.answers) for pair in pairs)
    found: dict[str, Any] = {"questions": questions, "instructions": len(pairs) - questions}
    for side in ("dense", "compressed"):
        marks = [getattr(pair, side) for pair in pairs]
        found[side] = {key: sum(getattr(mark, key) for mark in marks) for key in ("right", "ended", "loops")}
    kept, right = sum(pair.change == "kept" for pair in pairs), found["dense"]["right"]
    return found | {"kept_count": kept, "kept": kept / right if right else None}
