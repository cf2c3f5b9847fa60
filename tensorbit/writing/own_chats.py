"""Chats that a model writes for itself: first the user's words, then its own answer (Magpie, Xu et al. 2024)."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorbit.data.probes import is_shipped
from tensorbit.models.network import Network
from tensorbit.models.residency import batch_rows
from tensorbit.models.vocabulary import NO_THINKING, Vocabulary
from tensorbit.pattern import ceil_div
from tensorbit.runtime.generation import GREEDY
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.scripted import Script, run_in_lockstep

SAMPLE_QUESTION = Sampling(temperature=0.9, top_k=100)
SAMPLE_ANSWER = Sampling(temperature=0.6, top_k=100)
MIN_CONVERSATION_RATIO = 8  # to the length of its system prompt, which would otherwise be most of the text
SENTENCE_END = re.compile(r"(?<![\d\s])[.!?。](?=\s|$)")

# Left alone, a model writes long requests, and seldom a question of fact. As a quiz-master it writes many.
QUIZ = "Write a quiz of short, easy questions for children about {}."
QUIZ_ITEMS = 3
SUBJECTS = (
    "geography", "countries", "cities", "history", "famous people", "animals", "plants", "the human body", "food",
    "colors", "numbers", "arithmetic", "time", "space", "chemistry", "physics", "weather", "books", "art", "music",
    "sports", "films", "words", "languages", "computers", "companies", "inventions", "everyday life", "jobs", "money",
    "travel", "nature",
)  # fmt: skip
QUESTION_OPENERS = (
    "What is the", "What is the", "What is", "What", "What", "Which", "Who", "How many", "In which", "Where",
)  # fmt: skip
# An empty opener leaves the language and the form to the model.
REQUEST_OPENERS = (
    "Write a", "Give me", "List", "Name", "Tell me", "Explain", "Describe", "Suggest", "How do I", "I", "", "", "",
)  # fmt: skip

MAX_QUESTION_TOKENS = 16
MAX_BRIEF_ANSWER_TOKENS = 28
MAX_REQUEST_TOKENS = 40
MAX_ANSWER_TOKENS = 128
# A little under the usual tokens of a question or a request with its answer, so that one batch is mostly enough.
BRIEF_TURN_TOKENS = 32
REQUEST_TURN_TOKENS = 90


@dataclass
class Chat:
    """A question or its answer, as it is being written."""

    question: list[int] = field(default_factory=list)
    answer: list[int] = field(default_factory=list)
    ended: bool = False  # it came to its own end, and was not cut off


class ChatWriter:
    """Has a model write windows of `length` tokens of chat. `on_tokens` is told of the tokens as they are finished."""

    def __init__(
        self, network: Network, vocabulary: Vocabulary, length: int, seed: int, on_tokens: Callable[[int], object]
    ) -> None:
        assert vocabulary.turn is not None
        self.network = network
        self.vocabulary = vocabulary
        self.length = length
        self.random = random.Random(seed)
        self.on_tokens = on_tokens
        self.before_question, self.before_answer = vocabulary.turn
        self.asked: set[str] = set()

    def windows(self, count: int, brief: bool) -> list[list[int]]:
        """Write conversations of unrelated turns, and cut them into windows. `brief` turns are questions of fact."""
        opening_tokens = len(self._encode(self.before_question))
        target_tokens = max(1, ceil_div(MIN_CONVERSATION_RATIO * opening_tokens, self.length)) * self.length
        tokens_per_turn = BRIEF_TURN_TOKENS if brief else REQUEST_TURN_TOKENS
        windows: list[list[int]] = []
        messages: list[dict[str, str]] = []
        message_tokens = 0  # an estimate, which saves rendering the template after every turn
        while len(windows) < count:
            finished_before = len(windows)
            missing_tokens = (count - len(windows)) * self.length - message_tokens
            for question, answer in self._write_turns(max(4, missing_tokens // tokens_per_turn), brief):
                messages.append({"role": "user", "content": question})
                messages.append({"role": "assistant", "content": answer})
                message_tokens += len(self._encode(f"{question}{self.before_answer}{answer}{self.before_answer}"))
                if opening_tokens + message_tokens < target_tokens:
                    continue
                # A template that shows only some of its turns would never reach the target.
                repeat = message_tokens > 4 * target_tokens
                if new_windows := self._cut(messages, target_tokens, repeat):
                    windows += new_windows[: count - len(windows)]
                    messages = []
                    message_tokens = 0
            self.on_tokens((len(windows) - finished_before) * self.length)
        return windows

    def _cut(self, messages: list[dict[str, str]], target_tokens: int, repeat: bool) -> list[list[int]]:
        """Cut the start of a conversation into windows. One that is too short gives none, unless it may repeat."""
        tokens = self._encode(self.vocabulary.chat(messages, reply=False, variables=NO_THINKING))
        if repeat:
            tokens *= target_tokens
        if len(tokens) < target_tokens:
            return []
        return [tokens[start : start + self.length] for start in range(0, target_tokens, self.length)]

    def _write_turns(self, count: int, brief: bool) -> list[tuple[str, str]]:
        """Write up to `count` questions in one batch, and their answers in another."""
        answer_limit = min(MAX_BRIEF_ANSWER_TOKENS if brief else MAX_ANSWER_TOKENS, self.length)
        template_tokens = len(self._encode(self.before_question + self.before_answer))
        count = min(count, batch_rows(self.network, template_tokens + 4 * MAX_QUESTION_TOKENS + answer_limit))
        drafts = self._quiz(count) if brief else self._requests(count)
        questions = self._usable_questions(drafts)[:count]
        chats = [Chat() for _ in questions]
        prompts = [f"{self.before_question}{question}{self.before_answer}" for question in questions]
        self._generate(prompts, [self._write_answer(chat, answer_limit, brief) for chat in chats], answer_limit)
        return [(question, self._answer_text(chat)) for question, chat in zip(questions, chats, strict=True)]

    def _usable_questions(self, drafts: list[Chat]) -> list[str]:
        """Pick whole and new questions, or any if a poor model wrote none. A probe is never picked."""
        by_text = {self._decode(chat.question).strip(): chat for chat in drafts}
        allowed = [text for text in by_text if not is_shipped(text)]
        preferred = [text for text in allowed if text and by_text[text].ended and text not in self.asked]
        self.asked.update(preferred)
        return preferred or allowed or ["?"]

    def _answer_text(self, chat: Chat) -> str:
        """Decode an answer. One that was cut off loses its unfinished sentence."""
        text = self._decode(chat.answer).strip()
        sentence_ends = [match.end() for match in SENTENCE_END.finditer(text)]
        if chat.ended or not sentence_ends:
            return text
        return text[: sentence_ends[-1]]

    def _encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text, special=False)

    def _decode(self, tokens: list[int]) -> str:
        return self.vocabulary.tokenizer.decode(tokens)

    def _generate(self, prompts: list[str], scripts: Sequence[Script], max_new_tokens: int) -> None:
        """Run each script after its prompt, in one batch."""
        prompt_ids = [self._encode(prompt) or [self.vocabulary.start] for prompt in prompts]
        most_tokens = min(max(map(len, prompt_ids)) + max_new_tokens, self.network.context)
        scripts = [_after_prompt(ids, script) for ids, script in zip(prompt_ids, scripts, strict=True)]
        run_in_lockstep(self.network, scripts, most_tokens, self.random.getrandbits(62))

    def _quiz(self, count: int) -> list[Chat]:
        """Draft half as many questions again as `count`, since some will not be usable."""
        quizzes = [[Chat() for _ in range(QUIZ_ITEMS)] for _ in range(ceil_div(3 * count, 2 * QUIZ_ITEMS))]
        requests = [QUIZ.format(self.random.choice(SUBJECTS)) for _ in quizzes]
        prompts = [f"{self.before_question}{request}{self.before_answer}1." for request in requests]
        self._generate(prompts, [self._write_quiz(quiz) for quiz in quizzes], QUIZ_ITEMS * (MAX_QUESTION_TOKENS + 4))
        return [chat for quiz in quizzes for chat in quiz]

    def _requests(self, count: int) -> list[Chat]:
        """Draft requests, by letting the model speak in the user's turn."""
        openers = self.random.choices(REQUEST_OPENERS, k=count)
        chats = [Chat(self._encode(opener)) for opener in openers]
        scripts = [self._write_question(chat, min(MAX_REQUEST_TOKENS, self.length), stops="?.。") for chat in chats]
        self._generate([self.before_question + opener for opener in openers], scripts, MAX_REQUEST_TOKENS)
        return chats

    def _write_quiz(self, quiz: list[Chat]) -> Script:
        """Write a numbered list of questions, up to the first item that is no question."""
        for number, chat in enumerate(quiz, 1):
            opener = self._encode(f" {self.random.choice(QUESTION_OPENERS)}")
            chat.question += opener
            yield from opener
            yield from self._write_question(chat, MAX_QUESTION_TOKENS, stops="?\n")
            chat.ended = self._decode(chat.question).endswith("?")
            if not chat.ended:
                return
            yield from self._encode(f"\n{number + 1}.")

    def _write_question(self, chat: Chat, limit: int, stops: str) -> Script:
        """Sample until the turn ends, or a token holds one of the characters `stops`."""
        while len(chat.question) < limit and not chat.ended:
            token = yield SAMPLE_QUESTION
            if token in self.vocabulary.user_turn_ends:
                chat.ended = True
                return
            chat.question.append(token)
            chat.ended = any(character in stops for character in self._decode([token]))
            yield token

    def _write_answer(self, chat: Chat, limit: int, brief: bool) -> Script:
        """Sample an answer. A brief one is the likeliest, up to the end of its first sentence."""
        while len(chat.answer) < limit:
            token = yield GREEDY if brief else SAMPLE_ANSWER
            if token in self.vocabulary.turn_ends:
                chat.ended = True
                return
            chat.answer.append(token)
            if brief and len(chat.answer) > 3 and SENTENCE_END.search(self._decode(chat.answer[-2:])):
                return
            yield token


def _after_prompt(prompt: list[int], script: Script) -> Script:
    yield from prompt
    yield from script
