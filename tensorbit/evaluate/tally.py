"""Mark the answers to the probes, and count them."""

from dataclasses import dataclass
from typing import Self

from tensorbit.data.probes import words
from tensorbit.evaluate.results import Answer, Answers

NGRAM = 4  # words
LOOP_SHARE = 0.4  # an answer loops if over this share of its n-grams are repeats
UNSPACED_SCRIPTS = "\u0e00"  # Thai, the first script in Unicode that has no spaces between words


def is_right(text: str, answers: list[str]) -> bool:
    return any(_contains(text, answer) for answer in answers)


def _contains(text: str, answer: str) -> bool:
    """An answer must appear as whole words. Symbols, and scripts without spaces, match anywhere."""
    answer_words = words(answer)
    if not answer_words or max(answer_words) >= UNSPACED_SCRIPTS:
        return answer in text
    return f" {answer_words} " in f" {words(text)} "


def loops(text: str) -> bool:
    parts = text.split()
    ngrams = [tuple(parts[start : start + NGRAM]) for start in range(len(parts) - NGRAM + 1)]
    repeats = len(ngrams) - len(set(ngrams))
    return repeats > LOOP_SHARE * len(ngrams)


@dataclass(frozen=True)
class MarkedAnswer:
    text: str
    right: bool = False
    ended: bool = False
    loops: bool = False

    @classmethod
    def of(cls, answer: Answer) -> Self:
        if answer.answers:  # a question's answer is cut too short to tell whether it ends or loops
            return cls(answer.text, right=is_right(answer.text, answer.answers))
        return cls(answer.text, ended=answer.ended, loops=loops(answer.text))


@dataclass(frozen=True)
class AnswerPair:
    """Both models' answers to one probe."""

    prompt: str
    expected: list[str]  # an instruction has none
    dense: MarkedAnswer
    compressed: MarkedAnswer

    @property
    def change(self) -> str:
        """Say in a word or two what compression did to the answer."""
        if self.dense.right:
            return "kept" if self.compressed.right else "lost"
        if self.compressed.right:
            return "gained"
        if self.expected:
            return "both wrong"
        if self.compressed.loops:
            return "loops"
        return "ends" if self.compressed.ended else "runs on"


@dataclass(frozen=True)
class ModelCounts:
    """How many of one model's answers are right, end, and loop."""

    right: int
    ended: int
    loops: int

    @classmethod
    def of(cls, answers: list[MarkedAnswer]) -> Self:
        return cls(
            right=sum(answer.right for answer in answers),
            ended=sum(answer.ended for answer in answers),
            loops=sum(answer.loops for answer in answers),
        )


@dataclass(frozen=True)
class Counts:
    """The tally of both models. `tensorbit eval --json` prints it under these names."""

    questions: int
    instructions: int
    dense: ModelCounts
    compressed: ModelCounts
    kept_count: int  # of the dense model's right answers, those that are still right
    kept: float | None  # the same as a share; None if the dense model has none right

    @classmethod
    def of(cls, pairs: list[AnswerPair]) -> Self:
        questions = sum(1 for pair in pairs if pair.expected)
        dense = ModelCounts.of([pair.dense for pair in pairs])
        kept_count = sum(pair.change == "kept" for pair in pairs)
        return cls(
            questions=questions,
            instructions=len(pairs) - questions,
            dense=dense,
            compressed=ModelCounts.of([pair.compressed for pair in pairs]),
            kept_count=kept_count,
            kept=kept_count / dense.right if dense.right else None,
        )


def pair_up(dense: Answers, compressed: Answers) -> list[AnswerPair]:
    """There are no pairs if either model skipped the probes."""
    if dense.skipped or compressed.skipped:
        return []
    return [
        AnswerPair(before.prompt, before.answers, MarkedAnswer.of(before), MarkedAnswer.of(after))
        for before, after in zip(dense.answers, compressed.answers, strict=True)
    ]
