"""Split a chat's answer, as it arrives, into the model's thoughts, its content and its calls of tools."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from tensorbit.models.thinking import ThinkingTags
from tensorbit.runtime.detokenizer import certain_length
from tensorbit.runtime.tool_calls import OPENING, OPENINGS, Call, split_calls
from tensorbit.schemas import Schema


class Place(Enum):
    """Where in an answer the parser is. It goes through these in order, and may skip any."""

    START = auto()
    THOUGHT = auto()
    BEFORE_CONTENT = auto()
    CONTENT = auto()
    CALLS = auto()  # which are read once the answer has ended


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass
class AnswerParser:
    tags: ThinkingTags
    place: Place
    tools: Mapping[str, Schema]  # those that may be called, by name, with the schemas of their arguments
    several_calls: bool
    is_json: bool  # then content is JSON, whose strings may hold any marker
    has_thought: bool = False
    _text: str = ""  # that has not been given out yet

    def add(self, text: str, finished: bool) -> Parts:
        """Take more text, and return the parts that have become certain."""
        self._text += text
        parts = Parts()
        if self.place is Place.START:
            self._start(finished)
        if self.place is Place.THOUGHT:
            parts.reasoning = self._thought(finished)
        if self.place is Place.BEFORE_CONTENT:
            self._before_content(finished)
        if self.place is Place.CONTENT:
            parts.content = self._content(finished)
        if self.place is Place.CALLS and finished:
            calls, rest = split_calls(self._take(len(self._text)), self.tools)
            parts.calls = calls if self.several_calls else calls[:1]
            parts.content += rest.strip() if calls else rest
        return parts

    def _take(self, length: int) -> str:
        taken = self._text[:length]
        self._text = self._text[length:]
        return taken

    def _start(self, finished: bool) -> None:
        start = self._text.lstrip()
        if start.startswith(self.tags.opening):
            self._text = start.removeprefix(self.tags.opening)
            self.place = Place.THOUGHT
        elif finished or not self.tags.opening.startswith(start):
            self.place = Place.BEFORE_CONTENT

    def _thought(self, finished: bool) -> str:
        self.has_thought = True
        thought, closing, after = self._text.partition(self.tags.closing)
        if closing:
            self._text = after
            self.place = Place.BEFORE_CONTENT
            return thought
        return self._take(len(thought) if finished else certain_length(thought, [self.tags.closing]))

    def _before_content(self, finished: bool) -> None:
        """Llama 3's calls have no marker, so an answer that opens as JSON may be one."""
        if self.has_thought:
            self._text = self._text.lstrip()
        start = self._text.lstrip()
        may_be_call = start.startswith(("{", *OPENINGS))
        if self.tools and may_be_call:
            self.place = Place.CALLS
        elif finished or not any(opening.startswith(start) for opening in OPENINGS):
            self.place = Place.CONTENT

    def _content(self, finished: bool) -> str:
        text = self._text
        if not self.tools or self.is_json:
            return self._take(len(text))
        if opening := OPENING.search(text):
            self.place = Place.CALLS
            return self._take(len(text[: opening.start()].rstrip()))
        if finished:
            return self._take(len(text))
        return self._take(len(text[: certain_length(text, OPENINGS)].rstrip()))  # the space before a call is dropped
