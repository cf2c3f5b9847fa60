"""Make Ollama's Go template from what the model's own template writes around marked messages.

The result writes a header, and then before each message the text that lies between the previous role and its own.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from tensorbit.errors import TensorbitError
from tensorbit.export.gguf import go_source
from tensorbit.export.gguf.go_source import Code, Pieces, choice, source
from tensorbit.export.gguf.prompts import Prompts
from tensorbit.models.thinking import thinking_tags
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.tool_calls import with_visible_calls

# Besides the usual roles: an assistant's turn that calls tools, and the answer that the model is to write.
CALLS = "calls"
REPLY = "reply"
LEADS = {  # the shortest conversation that ends in each role
    "user": ["user"],
    "assistant": ["user", "assistant"],
    CALLS: ["user", CALLS],
    "tool": ["user", CALLS, "tool"],
}
FOLLOWERS = {
    "user": ["assistant"],
    "assistant": ["user"],
    CALLS: ["tool", "user"],
    "tool": ["assistant", "tool", "user"],
}
MARK = "\u241f"  # on both sides of a message's number, and of a date's form
TOOL_NAMES = "marked_tool_one", "marked_tool_two"
ARGUMENTS = {"marked_key": "marked_value"}
CALL_ID = "call00000"  # Mistral's templates want nine characters
DATE = re.compile(f"{MARK}date(.*?){MARK}")
PLAIN_TAG = re.compile(r"[\w<>\[\]|/\s]*")


class Case(NamedTuple):
    """What a request has, apart from its turns."""

    thinks: bool
    has_system: bool = False
    has_tools: bool = False


WITH_TOOLS = Case(thinks=False, has_tools=True)


class GoTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.prompts = Prompts(vocabulary)
        self.tags = thinking_tags(vocabulary)
        self.called: tuple[str, ...] = TOOL_NAMES  # in one turn
        if self._around(LEADS["tool"], WITH_TOOLS) is None:  # Llama 3's template takes only one
            self.called = TOOL_NAMES[:1]

    def text(self) -> str | None:
        """None for a model that cannot chat."""
        if not (self._writes(["user"]) and self._writes(["user", "assistant", "user"])):
            return None
        return go_source.with_month_names(source(self._body()))

    def _writes(self, roles: list[str], has_tools: bool = False) -> bool:
        """With thinking and without. Every conversation that the template refuses falls back on such a one."""
        return all(self._around(roles, Case(thinks, has_tools=has_tools)) for thinks in (True, False))

    def _by_thinking(self, pieces: Callable[[bool], Pieces]) -> Pieces:
        return choice("$.Think", pieces(True), pieces(False)) if self.tags else pieces(False)

    def _transition(self, before: str, role: str) -> Pieces:
        return self._by_thinking(lambda thinks: _with_code(self._between(before, role, thinks)))

    def _body(self) -> Pieces:
        pieces: Pieces = [Code('{{ $before := "" }}{{ range $i, $_ := .Messages }}{{ if ne .Role "system" }}')]
        pieces += choice('eq $before ""', self._by_thinking(self._header), [])
        for before, role in self._pairs():
            pieces += choice(f'and (eq $before "{before}") (eq .Role "{role}")', self._transition(before, role), [])
        if self.tags:  # Ollama learns the tags from the plain text around .Thinking
            thought = self.tags.opening + "{{ .Thinking }}" + self.tags.closing
            pieces.append(Code("{{ if and .Thinking (eq (len (slice $.Messages $i)) 1) }}" + thought + "{{ end }}"))
        pieces.append(Code("{{ .Content }}{{ $before = .Role }}"))
        if self.takes_tools:
            pieces += self._calls()
        pieces.append(Code("{{ end }}{{ end }}"))
        for before in ("user", "tool") if self.takes_tools else ("user",):
            pieces += choice(f'eq $before "{before}"', self._transition(before, REPLY), [])
        return pieces

    def _pairs(self) -> list[tuple[str, str]]:
        """Ollama joins neighbouring messages of one role, but for those of tools."""
        pairs = [(before, role) for before, roles in FOLLOWERS.items() for role in roles]
        return pairs if self.takes_tools else pairs[:2]

    def _header(self, thinks: bool) -> Pieces:
        """All that comes before the words of the first turn."""

        def by_role(case: Case) -> Pieces:
            return choice('eq .Role "assistant"', self._opening("assistant", case), self._opening("user", case))

        def by_tools(case: Case) -> Pieces:
            if not self.takes_tools:
                return by_role(case)
            return choice("$.Tools", by_role(case._replace(has_tools=True)), by_role(case))

        return choice("$.System", by_tools(Case(thinks, has_system=True)), by_tools(Case(thinks)))

    def _opening(self, role: str, case: Case) -> Pieces:
        system = ["system"] if case.has_system else []
        turns = ["assistant", "user"] if role == "assistant" else ["user"]
        texts = self._around([*system, *turns], case)
        if texts is None and role == "assistant":  # the template wants a user first, who then says nothing
            return [*self._opening("user", case), *_with_code(self._between("user", role, case.thinks))]
        if texts is None:  # it has no place for a system message, which then opens the first request
            return [*self._opening(role, case._replace(has_system=False)), Code("{{ $.System }}"), "\n\n"]
        if case.has_system:
            return [*_with_code(texts[0]), Code("{{ $.System }}"), *_with_code(texts[1])]
        return _with_code(texts[0])

    def _between(self, before: str, role: str, thinks: bool) -> str:
        roles = [*LEADS[before], *{REPLY: [], "assistant": ["assistant", "user"]}.get(role, [role])]
        uses_tools = CALLS in roles
        texts = self._around(roles, Case(thinks, has_tools=uses_tools))
        if texts is None:  # the template refuses that order, so take the nearest that it knows
            return self._between("assistant" if role == "user" else "user", role, thinks)
        return texts[len(_marks(LEADS[before], self.called))]

    @cached_property
    def takes_tools(self) -> bool:
        """Ollama reads a call as JSON, and we can list the tools only before the first turn."""
        texts = self._around(LEADS["tool"], WITH_TOOLS)
        with_system = self._around(["system", "user"], WITH_TOOLS)
        if texts is None or _find_tools(texts[0]) is None or not self._writes(["user"], has_tools=True):
            return False
        return with_system is None or any(map(_find_tools, with_system[:2]))

    def _calls(self) -> Pieces:
        texts = self._around(LEADS["tool"], WITH_TOOLS)
        assert texts is not None
        opening, before_arguments, separator = texts[1:4]
        opening = opening.removeprefix(self._between("user", "assistant", thinks=False))
        if len(self.called) == 1:
            separator = "}" + opening
        tag = PLAIN_TAG.match(opening)  # Ollama learns how a call starts from the first plain text under .ToolCalls
        assert tag is not None
        return [
            Code("{{ if .ToolCalls }}" + tag[0]),
            opening[tag.end() :],
            Code("{{ range $j, $call := .ToolCalls }}"),
            *choice("$j", [separator], []),
            Code("{{ $call.Function.Name }}"),
            before_arguments,
            Code('{{ $call.Function.Arguments }}{{ end }}{{ $before = "' + CALLS + '" }}{{ end }}'),
        ]

    def _around(self, roles: list[str], case: Case) -> list[str] | None:
        """The texts before, between and after the marks. None if the template refuses, drops or reorders a message."""
        variables = {"enable_thinking": case.thinks, "strftime_now": lambda form: f"{MARK}date{form}{MARK}"}
        tools = [_tool(name) for name in TOOL_NAMES] if case.has_tools else None
        try:
            messages = [_message(index, role, self.called) for index, role in enumerate(roles)]
            messages = with_visible_calls(messages, self.vocabulary.template_source("tool_use"))
            text = self.vocabulary.chat(messages, tools=tools, variables=variables)
        except TensorbitError:
            return None
        if self.prompts.adds_start:  # Ollama then adds it too
            text = text.removeprefix(self.vocabulary.piece(self.prompts.start))
        texts = []
        for mark in _marks(roles, self.called):
            before, found, text = text.partition(mark)
            if not found:
                return None
            texts.append(before)
        return [*texts, text]


def _marks(roles: list[str], called: tuple[str, ...]) -> list[str]:
    """What stands for the conversation's own words, in the order in which a template writes them."""
    marks = []
    for index, role in enumerate(roles):
        if role == CALLS:
            marks += [mark for name in called for mark in (name, json.dumps(ARGUMENTS))]
        else:
            marks.append(f"{MARK}{index}{MARK}")
    return marks


def _message(index: int, role: str, called: tuple[str, ...]) -> dict[str, Any]:
    if role != CALLS:
        return {"role": role, "content": f"{MARK}{index}{MARK}", "tool_call_id": CALL_ID}
    functions = [{"name": name, "arguments": ARGUMENTS} for name in called]
    calls = [{"id": CALL_ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "", "parameters": {"properties": {}}}}


def _find_tools(text: str) -> tuple[re.Match[str], re.Match[str], str] | None:
    """Where the text shows each tool, as JSON or as Python prints it, and what Go calls that which it shows."""
    for shown, field in ((_tool, "$tool"), (lambda name: _tool(name)["function"], "$tool.Function")):
        first, second = (re.search(_in_any_spelling(shown(name)), text) for name in TOOL_NAMES)
        if first and second:
            return first, second, field
    return None


def _in_any_spelling(value: dict[str, Any]) -> str:
    parts = re.findall(r"\w+|\S", json.dumps(value))
    return r"\s*".join("[\"']" if part == '"' else re.escape(part) for part in parts)


def _with_code(text: str) -> Pieces:
    """A text of the template's, with code in the place of any date and list of tools."""
    if found := _find_tools(text):
        first, second, field = found
        separator = choice("$k", [text[first.end() : second.start()]], [])
        tools = [Code("{{ range $k, $tool := $.Tools }}"), *separator, Code("{{ json " + field + " }}{{ end }}")]
        return [*_with_code(text[: first.start()]), source(tools), *_with_code(text[second.end() :])]
    parts = DATE.split(text)  # every second one is a date's form
    return [go_source.date(part) if index % 2 else part for index, part in enumerate(parts)]
