"""Mark the answers to the probes, and count them."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Self

from tensorbit.evaluate.results import Answer, Answers
from tensorbit.schemas import is_valid

VALID_JSON = "valid JSON"  # what a probe with a schema expects
CODE_FENCE = re.compile(r"\A```\w*|```\Z")
NGRAM = 4  # words
LOOP_SHARE = 0.4  # an answer loops if over this share of it is repeats
SHORTEST_STUTTER = 40  # characters
STUTTER = re.compile(r"(\S{1,30}?)\1{3,}")  # such as !!!! or hahahaha, which has no words to count
# In these scripts no space marks the end of a word, so each character counts as one: Thai to Burmese, Khmer, and CJK.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
ALPHANUMERIC = rf"[^\W{UNSPACED}]"
TERM = re.compile(
    rf"""
    [{UNSPACED}]
    | (?: (?<!{ALPHANUMERIC}) (?<![-)%]) - (?=\.?\d) )?  # a minus, and not the hyphen of 3-5
      (?: \d+ (?:[.,]\d+)+ | (?<![\w.]) \.\d+ | \d{ALPHANUMERIC}* )
    | {ALPHANUMERIC}+ (?: [+\#]+ (?![\w+\#]) )?  # C++ and C# are not C
    """,
    re.VERBOSE,
)


def is_right(text: str, answers: list[str]) -> bool:
    return any(_contains(text, answer) for answer in answers)


def _contains(text: str, answer: str) -> bool:
    """An answer must appear as whole terms. One that has only symbols matches anywhere."""
    answer_terms = _terms(answer)
    if not answer_terms:
        return answer in text
    return f" {answer_terms} " in f" {_terms(text)} "


def _terms(text: str) -> str:
    """Give text as it is compared: its words and numbers, without case, punctuation or spacing."""
    plain = re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(map(_plain_number, TERM.findall(plain)))


def _plain_number(term: str) -> str:
    """Write 1,000 as 1000, 5.0 as 5 and .5 as 0.5. Any other term is unchanged."""
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", term):
        term = term.replace(",", "")
    term = re.sub(r"^(-?)\.", r"\g<1>0.", term)
    return re.sub(r"^(-?\d+)\.00?$", r"\1", term)


def loops(text: str) -> bool:
    return _repeats_words(text) or _stutters(text)


def _repeats_words(text: str) -> bool:
    words = WORD.findall(text)
    ngrams = [tuple(words[start : start + NGRAM]) for start in range(len(words) - NGRAM + 1)]
    repeats = len(ngrams) - len(set(ngrams))
    return repeats > LOOP_SHARE * len(ngrams)


def _stutters(text: str) -> bool:
    longest = max((len(match[0]) for match in STUTTER.finditer(text)), default=0)
    return longest >= SHORTEST_STUTTER and longest > LOOP_SHARE * len(text)


@dataclass(frozen=True)
class MarkedAnswer:
    text: str
    right: bool = False
    ended: bool = False
    loops: bool = False
    valid_json: bool | None = None  # None if its probe has no schema

    @classmethod
    def of(cls, answer: Answer) -> Self:
        if answer.json_schema is not None:
            valid = is_valid(CODE_FENCE.sub("", answer.text), answer.json_schema)
            has_answer = not answer.answers or is_right(answer.text, answer.answers)
            return cls(answer.text, right=valid and has_answer, valid_json=valid)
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
    """How many of one model's answers are right, end, loop, and keep their schema."""

    right: int
    ended: int
    loops: int
    valid_json: int

    @classmethod
    def of(cls, answers: list[MarkedAnswer]) -> Self:
        return cls(
            right=sum(answer.right for answer in answers),
            ended=sum(answer.ended for answer in answers),
            loops=sum(answer.loops for answer in answers),
            valid_json=sum(bool(answer.valid_json) for answer in answers),
        )


@dataclass(frozen=True)
class Counts:
    """The tally of both models. `tensorbit eval --json` prints it under these names."""

    questions: int
    instructions: int
    schemas: int  # the questions that have one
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
            schemas=sum(pair.dense.valid_json is not None for pair in pairs),
            dense=dense,
            compressed=ModelCounts.of([pair.compressed for pair in pairs]),
            kept_count=kept_count,
            kept=kept_count / dense.right if dense.right else None,
        )


def _expected(answer: Answer) -> list[str]:
    """A probe with a schema is a question, even if it names no answer."""
    if answer.json_schema is None:
        return answer.answers
    return answer.answers or [VALID_JSON]


def pair_up(dense: Answers, compressed: Answers) -> list[AnswerPair]:
    """There are no pairs if either model skipped the probes."""
    if dense.skipped or compressed.skipped:
        return []
    return [
        AnswerPair(before.prompt, _expected(before), MarkedAnswer.of(before), MarkedAnswer.of(after))
        for before, after in zip(dense.answers, compressed.answers, strict=True)
    ]
