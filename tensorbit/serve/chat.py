"""What a chat request asks of the model: its prompt, the grammar of its answer, and how that answer is read."""

import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic_core import to_json

from tensorbit.errors import TensorbitError, warn
from tensorbit.models.thinking import THINK
from tensorbit.runtime import tool_calls
from tensorbit.runtime.constraint import GAP, Constraint, json_rule
from tensorbit.runtime.messages import plain_messages
from tensorbit.runtime.runner import Runner
from tensorbit.schemas import MAX_BYTES, Schema, checked_schema
from tensorbit.serve.answer_parser import AnswerParser, Place
from tensorbit.serve.limits import APIError
from tensorbit.serve.requests import AllowedTools, ChatRequest, Function, Message, NamedTool

NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
SET_BY_THE_SERVER = "messages", "tools", "add_generation_prompt"  # among a template's variables
MAX_REQUEST_SCHEMA_BYTES = 2 * MAX_BYTES  # of all that one answer is held to
ANY_TEXT = "/(?s:.*)/"


class Chat:
    def __init__(self, runner: Runner, request: ChatRequest) -> None:
        self.runner = runner
        self.request = request
        self.functions = _callable_functions(request)
        self.must_call = _must_call(request)
        self.several_calls = request.parallel_tool_calls and not isinstance(request.tool_choice, NamedTool)
        self.schema = request.response_format.checked_schema()
        self.tags = runner.thinking_tags or THINK
        text = self._prompt_text()
        self.starts_in_thought = self.tags.is_open_after(text)
        self.prompt = runner.tokenize(text, special=False)

    def _prompt_text(self) -> str:
        request = self.request
        variables = dict(request.chat_template_kwargs)
        for name in SET_BY_THE_SERVER:
            if name in variables:
                raise APIError(400, f"`chat_template_kwargs` may not set {name}.", "chat_template_kwargs")
        if request.reasoning_effort:
            variables.setdefault("reasoning_effort", request.reasoning_effort)
            variables.setdefault("enable_thinking", request.reasoning_effort != "none")
        shown = request.tools
        if isinstance(request.tool_choice, AllowedTools):  # nothing else keeps a free answer from calling the others
            shown = [tool for tool in shown if tool.function.name in self.functions]
        tools = [tool.model_dump(exclude_unset=True) for tool in shown] if self.functions else None
        messages = plain_messages([_for_template(message) for message in request.messages])
        template = self.runner.vocabulary.template_source("tool_use")
        if tool_calls.call_format(template).sign in template:  # which then tells the model how to write a call
            messages = tool_calls.with_visible_calls(messages, template)
        without_tools = None
        if self.functions:
            with suppress(TensorbitError):  # a template may need them to write earlier calls
                without_tools = self.runner.vocabulary.chat(messages, variables=variables)
        text = self.runner.vocabulary.chat(messages, tools=tools, variables=variables)
        if text == without_tools:
            _warn_of_unseen_tools()
        return text

    @property
    def shown_tokens(self) -> list[int]:
        """The special tokens that the parser must see."""
        markers = [*self.tags, *(tool_calls.MARKERS if self.functions else ())]
        return list(self.runner.vocabulary.added_in(markers).values())

    def parser(self) -> AnswerParser:
        place = Place.THOUGHT if self.starts_in_thought else Place.START
        tools = {name: function.parameters for name, function in self.functions.items()}
        return AnswerParser(self.tags, place, tools, self.several_calls, is_json=self.schema is not None)

    def constraint(self) -> Constraint | None:
        """With both tools and a schema, the model chooses between a call and an answer."""
        if self.schema is None and not self.must_call:
            return None
        rules = []
        choices = []
        if self.schema is not None and not self.must_call:
            rules.append(f"value: {json_rule(self.schema)}")
            choices.append("value")
        if self.functions:
            rules += self._call_rules()
            choices.append("calls")
        start = f"{GAP} ({' | '.join(choices)})"
        thought_end = ""
        if self.runner.thinking_tags or self.starts_in_thought:
            rules.append(self._thought_rule())
            start = f"{self._thought_term()} {start}"
            thought_end = self.tags.closing
        return self.runner.grammars.compile("\n".join([f"start: {start}", *rules]), thought_end)

    def _call_rules(self) -> list[str]:
        parameters = [function.parameters for function in self.functions.values()]
        if (size := len(to_json([*parameters, self.schema]))) > MAX_REQUEST_SCHEMA_BYTES:
            limit = f"{MAX_REQUEST_SCHEMA_BYTES:,}"
            raise APIError(400, f"The request's schemas have {size:,} bytes in all, and the limit is {limit}.", "tools")
        rules = []
        rule_names = {}
        for index, (name, function) in enumerate(self.functions.items()):
            rule_names[name] = f"arguments_{index}"
            rules.append(f"{rule_names[name]}: {json_rule(_arguments_schema(function))}")
        call_format = tool_calls.call_format(self.runner.vocabulary.template_source("tool_use"))
        return rules + call_format.rules(rule_names, self.several_calls, self.runner.grammars.literal)

    def _thought_term(self) -> str:
        if self.starts_in_thought:
            return "thought"
        if self.request.chat_template_kwargs.get("enable_thinking", self.request.reasoning_effort != "none") is False:
            return ""
        return f"({self.runner.grammars.literal(self.tags.opening)} thought)?"

    def _thought_rule(self) -> str:
        """Any text, up to the first closing tag. A special token is no text, so it ends a thought by itself."""
        closing = self.runner.grammars.literal(self.tags.closing)
        if closing.startswith('"'):
            return f"thought[lazy]: {ANY_TEXT} {closing}"
        spelt_out = re.escape(self.tags.closing).replace("/", r"\/")  # which the parser would take for the token
        return f"thought: WORDS {closing}\nWORDS: {ANY_TEXT} & ~/(?s:.*){spelt_out}(?s:.*)/"


def _must_call(request: ChatRequest) -> bool:
    choice = request.tool_choice
    if isinstance(choice, AllowedTools):
        return choice.allowed_tools.mode == "required"
    return choice == "required" or isinstance(choice, NamedTool)


def _callable_functions(request: ChatRequest) -> dict[str, Function]:
    functions = {tool.function.name: tool.function for tool in request.tools}
    if len(functions) < len(request.tools):
        raise APIError(400, "Two of the `tools` have one name.", "tools")
    match request.tool_choice:
        case "none":
            names = []
        case NamedTool(function=named):
            names = [named.name]
        case AllowedTools(allowed_tools=subset):
            names = [tool.function.name for tool in subset.tools]
        case _:
            names = list(functions)
    for name in names:
        if name not in functions:
            raise APIError(400, f"`tool_choice` names {name}, which is not among the `tools`.", "tool_choice")
    if not names and _must_call(request):
        raise APIError(400, "`tool_choice` is required, and there are no `tools`.", "tool_choice")
    return {name: functions[name] for name in names}


def _arguments_schema(function: Function) -> Schema:
    schema = checked_schema(function.parameters or NO_ARGUMENTS, f"The schema of {function.name}")
    if schema.get("type", "object") != "object":
        raise APIError(400, f"The `parameters` of {function.name} must be of type object.", "tools")
    return schema | {"type": "object"}


def _for_template(message: Message) -> dict[str, Any]:
    """Templates know no developer, and take a call's arguments as an object."""
    fields = message.model_dump(exclude_none=True, exclude={"parsed"})
    if message.reasoning is not None:
        fields.setdefault("reasoning_content", message.reasoning)
    if message.role == "developer":
        fields["role"] = "system"
    if message.role == "assistant":
        fields.setdefault("content", "")
    for call in fields.get("tool_calls", ()):
        with suppress(ValueError, TypeError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return fields


@cache
def _warn_of_unseen_tools() -> None:
    warn("The model's chat template has no place for tools, so the model is not told of those in a request.")
