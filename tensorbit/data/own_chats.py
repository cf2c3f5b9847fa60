"""Chats that a model writes for itself: first the user's words, then its own answer (Magpie, Xu et al. 2024)."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorbit.data.probes import is_shipped
from tensorbit.models.batch_generation import BatchRow, SampleToken, generate_batch
from tensorbit.models.network import Network
from tensorbit.models.residency import batch_rows
from tensorbit.models.vocabulary import DIRECT, Vocabulary, shared_prefix

ASKING, ANSWERING = SampleToken(0.9, 100), SampleToken(0.6, 100)
CONVERSATION = 8  # times as long as its system prompt at least, or that would be most of the text
SENTENCE_END = re.compile(r"(?<![\d\s])[.!?。](?=\s|$)")

# Left alone, a model writes long requests, and seldom a question of fact. As a quiz-master it writes many.
QUIZ = "Write a quiz of short, easy questions for children about {}."
QUIZ_ITEMS, QUIZ_TOKENS, BRIEF_TOKENS = 3, 16, 28
SUBJECTS = re.split(
    ", ",
    "geography, countries, cities, history, famous people, animals, plants, the human body, food, colors, numbers, "
    "arithmetic, time, space, chemistry, physics, weather, books, art, music, sports, films, words, languages, "
    "computers, companies, inventions, everyday life, jobs, money, travel, nature",
)
QUESTION_OPENERS = re.split(
    ", ", "What is the, What is the, What is, What, What, Which, Who, How many, In which, Where"
)
# An empty opener leaves the language and the form to the model.
REQUEST_OPENERS = re.split(", ", "Write a, Give me, List, Name, Tell me, Explain, Describe, Suggest, How do I, I, , , ")
REQUEST_TOKENS, ANSWER_TOKENS = 40, 128
BRIEF_TURN, REQUEST_TURN = 32, 90  # a little under their usual tokens, so that one batch is mostly enough


@dataclass
class Chat:
    question: list[int] = field(default_factory=list)
    answer: list[int] = field(default_factory=list)
    ended: bool = False


class ChatWriter:
    def __init__(
        self, network: Network, vocabulary: Vocabulary, length: int, seed: int, tick: Callable[[int], object]
    ) -> None:
        assert vocabulary.turn is not None
        self.network, self.vocabulary, self.random, self.tick = network, vocabulary, random.Random(seed), tick
        self.length, (self.before, self.between) = length, vocabulary.turn
        self.decode, self.ends = vocabulary.tokenizer.decode, vocabulary.turn_ends
        self.asked: set[str] = set()

    def windows(self, count: int, brief: bool) -> list[list[int]]:
        """Conversations of unrelated turns, cut into windows. `brief` ones are questions of fact."""
        rows: list[list[int]] = []
        turns: list[dict[str, str]] = []
        length, opening, size = self.length, len(self._encode(self.before)), 0
        span = -(-CONVERSATION * opening // length) * length or length
        while len(rows) < count:
            done, missing = len(rows), (count - len(rows)) * length - size
            for question, answer in self._chats(max(4, missing // (BRIEF_TURN if brief else REQUEST_TURN)), brief):
                turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                size += len(self._encode(f"{question}{self.between}{answer}{self.between}"))
                if opening + size >= span and (new := self._cut(turns, span, last_chance=size > 4 * span)):
                    rows, turns, size = (rows + new)[:count], [], 0
            self.tick(len(rows) - done)
        return rows

    def _cut(self, turns: list[dict[str, str]], span: int, last_chance: bool) -> list[list[int]]:
        tokens = self._encode(self.vocabulary.chat(turns, reply=False, **DIRECT))
        if last_chance:  # the template shows only some of its turns
            tokens *= span
        return [tokens[at : at + self.length] for at in range(0, span, self.length)] if len(tokens) >= span else []

    def _chats(self, count: int, brief: bool) -> list[tuple[str, str]]:
        limit = min(BRIEF_TOKENS if brief else ANSWER_TOKENS, self.length)
        longest = len(self._encode(self.before + self.between)) + 4 * QUIZ_TOKENS + limit
        count = min(count, batch_rows(self.network, longest))
        questions = self._fresh(self._quiz(count) if brief else self._requests(count))[:count]
        chats = [Chat() for _ in questions]
        prompts = [f"{self.before}{question}{self.between}" for question in questions]
        self._generate(prompts, [self._answer(chat, limit, brief) for chat in chats], limit)
        return [(question, self._finished(chat)) for question, chat in zip(questions, chats, strict=True)]

    def _fresh(self, written: list[Chat]) -> list[str]:
        """Never a probe. Whole and new questions are preferred, but a poor model may write none."""
        allowed = {text: chat for chat in written if not is_shipped(text := self.decode(chat.question).strip())}
        good = [text for text, chat in allowed.items() if chat.ended and text and text not in self.asked]
        self.asked.update(good)
        return good or list(allowed) or ["?"]

    def _finished(self, chat: Chat) -> str:
        text = self.decode(chat.answer).strip()
        stops = [] if chat.ended else [found.end() for found in SENTENCE_END.finditer(text)]
        return text[: stops[-1]] if stops else text

    def _encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text, special=False)

    def _generate(self, prompts: list[str], scripts: Sequence[BatchRow], room: int) -> None:
        """Each script follows its prompt, for up to `room` tokens."""
        rows = [self._encode(prompt) for prompt in prompts]
        rows = rows if shared_prefix(rows) else [[self.vocabulary.start, *row] for row in rows]
        capacity = min(max(map(len, rows)) + room, self.network.context)
        prefix = shared_prefix(rows)[:capacity]
        scripts = [_after(row[len(prefix) :], script) for row, script in zip(rows, scripts, strict=True)]
        generate_batch(self.network, prefix, scripts, capacity, self.random.getrandbits(62))

    def _quiz(self, count: int) -> list[Chat]:
        quizzes = [[Chat() for _ in range(QUIZ_ITEMS)] for _ in range(-(-count * 3 // (2 * QUIZ_ITEMS)))]
        prompts = [f"{self.before}{QUIZ.format(self.random.choice(SUBJECTS))}{self.between}1." for _ in quizzes]
        self._generate(prompts, list(map(self._items, quizzes)), QUIZ_ITEMS * (QUIZ_TOKENS + 4))
        return [chat for quiz in quizzes for chat in quiz]

    def _items(self, quiz: list[Chat]) -> BatchRow:
        for number, chat in enumerate(quiz, 2):
            chat.question += self._encode(f" {self.random.choice(QUESTION_OPENERS)}")
            yield from list(chat.question)
            yield from self._ask(chat, QUIZ_TOKENS, "?\n")
            chat.ended = self.decode(chat.question).endswith("?")
            if not chat.ended:
                return
            yield from self._encode(f"\n{number}.")

    def _requests(self, count: int) -> list[Chat]:
        openers = self.random.choices(REQUEST_OPENERS, k=count)
        chats = [Chat(self._encode(opener)) for opener in openers]
        scripts = [self._ask(chat, min(REQUEST_TOKENS, self.length), "?.。") for chat in chats]
        self._generate([self.before + opener for opener in openers], scripts, REQUEST_TOKENS)
        return chats

    def _ask(self, chat: Chat, limit: int, stops: str) -> BatchRow:
        while len(chat.question) < limit and not chat.ended:
            if (token := (yield ASKING)) in self.ends:
                chat.ended = True
                return
            chat.question.append(token)
            chat.ended = bool(set(stops) & set(self.decode([token])))
            yield token

    def _answer(self, chat: Chat, limit: int, brief: bool) -> BatchRow:
        """A brief answer is the likeliest one, up to the end of its first sentence."""
        while len(chat.answer) < limit:
            if (token := (yield SampleToken(0) if brief else ANSWERING)) in self.ends:
                chat.ended = True
                return
            chat.answer.append(token)
            if brief and len(chat.answer) > 3 and SENTENCE_END.search(self.decode(chat.answer[-2:])):
                return
            yield token


def _after(tokens: list[int], script: BatchRow) -> BatchRow:
    yield from tokens
    yield from script
