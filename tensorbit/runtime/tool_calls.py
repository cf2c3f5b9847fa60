"""How models write a call of a tool: reading any of the formats, and a grammar for the model's own."""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorbit.runtime.constraint import GAP
from tensorbit.schemas import Schema

OPENINGS = "<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"
CLOSING = "</tool_call>"
MARKERS = *OPENINGS, CLOSING, "[CALL_ID]", "[ARGS]"
OPENING = re.compile("|".join(map(re.escape, OPENINGS)))
LEAD = re.compile(rf"[\s;]*(?:{OPENING.pattern})?\s*")
NAME_BEFORE_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
# Qwen3-Coder and Qwen3.5 write a call as nested tags.
TAGGED_CALL = re.compile(r"<function=([\w.-]+)>(.*?)</function>", re.DOTALL)
TAGGED_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as their templates show earlier arguments


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON


class CallFormat(NamedTuple):
    """The text around the calls of one answer."""

    sign: str  # in the chat templates that use it
    before_arguments: str  # where NAME stands for the tool's name
    after_arguments: str
    marker: str = ""  # once, before all the calls
    brackets: tuple[str, str] = ("", "")  # around them all
    separator: str = ""

    def text(self, calls: Sequence[Call]) -> str:
        written = [
            self.before_arguments.replace("NAME", call.name) + call.arguments + self.after_arguments for call in calls
        ]
        opening, closing = self.brackets
        return self.marker + opening + self.separator.join(written) + closing

    def rules(self, argument_rules: dict[str, str], several: bool, literal: Callable[[str], str]) -> list[str]:
        """Return the grammar of `calls`, given each tool's name and the rule for its arguments."""
        starts = [
            f"{literal(self.before_arguments.replace('NAME', name))} {rule}" for name, rule in argument_rules.items()
        ]
        marker = f"{literal(self.marker)} {GAP}" if self.marker else ""
        opening, closing = map(literal, self.brackets)
        more = f"({literal(self.separator)} call)*" if several else ""
        return [
            f"calls: {marker} {opening} call {more} {closing}",
            f"call: ({' | '.join(starts)}) {literal(self.after_arguments)}",
        ]


HERMES = CallFormat(  # and Qwen
    sign="<tool_call>",
    before_arguments='<tool_call>\n{"name": "NAME", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)
MISTRAL_NAMED = CallFormat(sign="[ARGS]", before_arguments="[TOOL_CALLS]NAME[ARGS]", after_arguments="")
MISTRAL_LIST = CallFormat(
    sign="[TOOL_CALLS]",
    before_arguments='{"name": "NAME", "arguments": ',
    after_arguments="}",
    marker="[TOOL_CALLS]",
    separator=", ",
    brackets=("[", "]"),
)
LLAMA3 = CallFormat(
    sign='"parameters"', before_arguments='{"name": "NAME", "parameters": ', after_arguments="}", separator="; "
)


def call_format(template: str) -> CallFormat:
    """Return the format that a chat template writes. Hermes' serves for one that writes none that we know."""
    return next((row for row in (HERMES, MISTRAL_NAMED, MISTRAL_LIST, LLAMA3) if row.sign in template), HERMES)


def with_visible_calls(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """Some templates, such as SmolLM3's, drop `tool_calls`, and want an earlier call in the message's content."""
    if "tool_calls" in template:
        return messages

    def visible(message: dict[str, Any]) -> dict[str, Any]:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [Call(one["name"], json.dumps(one["arguments"], ensure_ascii=False)) for one in functions]
        return message | {"content": message["content"] + call_format(template).text(calls)} if calls else message

    return list(map(visible, messages))


def split_calls(text: str, tools: Mapping[str, Schema]) -> tuple[list[Call], str]:
    """Return the calls in a text, and the rest of it. `tools` has the schema of each one's arguments.

    JSON with no marker is a call only if it names one of them.
    """
    calls: list[Call] = []
    rest = ""
    position = 0
    while position < len(text):
        lead = LEAD.match(text, position)
        assert lead
        if tagged := TAGGED_CALL.match(text, lead.end()):
            found, end = _tagged_call(tagged[1], tagged[2], tools.get(tagged[1], {})), tagged.end()
        else:
            found, end = _calls_at(text, lead.end())
        is_marked = bool(OPENING.search(lead[0]))
        if found and (is_marked or all(call.name in tools for call in found)):
            calls += found
            position = len(text) - len(text[end:].lstrip().removeprefix(CLOSING))
        else:
            following = OPENING.search(text, max(lead.end(), position + 1))
            end = following.start() if following else len(text)
            rest += text[position:end]
            position = end
    return calls, rest


def _tagged_call(name: str, body: str, schema: Schema) -> list[Call]:
    """There is none unless all of the body is arguments."""
    if TAGGED_ARGUMENT.sub("", body).strip():
        return []
    arguments = {key: _typed(text, _types_of(key, schema)) for key, text in TAGGED_ARGUMENT.findall(body)}
    return [Call(name, json.dumps(arguments, ensure_ascii=False))]


def _types_of(key: str, schema: Schema) -> list[object]:
    """The types that a schema, which nobody has checked, names for one of its properties."""
    properties = schema.get("properties")
    own = properties.get(key) if isinstance(properties, dict) else None
    match own:
        case {"type": [*names]}:
            return names
        case {"type": name}:
            return [name]
        case {"anyOf": [*choices]}:
            return [choice.get("type") for choice in choices if isinstance(choice, dict)]
    return []


def _typed(text: str, types: list[object]) -> object:
    """Tags do not quote a string, so only the schema tells 3 from "3"."""
    is_null = "null" in types and text in ("null", "None")
    if "string" in types and not is_null:
        return text
    try:
        return json.loads(text, parse_float=_finite, parse_constant=str)
    except (ValueError, RecursionError):
        return PYTHON_WORDS.get(text, text)


def _finite(number: str) -> float:
    """1e999 is valid JSON, and Python would write it back as Infinity, which is not."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _calls_at(text: str, start: int) -> tuple[list[Call], int]:
    """Read one call, or a list of them, and return where it ends. There is none unless all of it is well formed."""
    named = NAME_BEFORE_ARGUMENTS.match(text, start)
    try:
        value, end = json.JSONDecoder(parse_float=_finite).raw_decode(text, named.end() if named else start)
    except (ValueError, RecursionError):
        return [], start
    if named:
        value = {"name": named[1], "arguments": value}
    calls = []
    for item in value if isinstance(value, list) else [value]:
        match item:
            case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
                calls.append(Call(name, json.dumps(arguments, ensure_ascii=False)))
            case {"name": str(name), "arguments": str(arguments)}:
                calls.append(Call(name, arguments))
            case _:
                return [], start
    return calls, end
