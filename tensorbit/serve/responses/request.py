"""The body of a request to /v1/responses, and the chat that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from tensorbit.serve.limits import APIError
from tensorbit.serve.requests import (
    BY_TYPE,
    MAX_TOOLS,
    AllowedTools,
    ChatRequest,
    Count,
    EarlierFunctionCall,
    EarlierToolCall,
    Function,
    FunctionName,
    Message,
    NamedSchema,
    NamedTool,
    ResponseFormat,
    Strict,
    TextRequest,
    Tool,
    ToolName,
    ToolSubset,
)


class Returned(Strict):
    """Clients send our output back as input, with its ids and whatever they have added."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Returned):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class MessageItem(Returned):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]


class ReasoningItem(Returned):
    type: Literal["reasoning"]
    content: list[TextPart] = []


class CallItem(Returned):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Returned):
    type: Literal["function_call_output"]
    call_id: str
    output: str | list[TextPart]


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, BY_TYPE]


class FunctionTool(Function):
    type: Literal["function"]

    def for_chat(self) -> Tool:
        function = Function.model_validate(self.model_dump(exclude={"type"}, exclude_unset=True))
        return Tool(type="function", function=function)


class FunctionChoice(Strict):
    type: Literal["function"]
    name: ToolName

    def for_chat(self) -> NamedTool:
        return NamedTool(type="function", function=FunctionName(name=self.name))


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionChoice]

    def for_chat(self) -> AllowedTools:
        subset = ToolSubset(mode=self.mode, tools=[tool.for_chat() for tool in self.tools])
        return AllowedTools(type="allowed_tools", allowed_tools=subset)


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Strict):
    format: TextFormat = TextFormat(schema={})
    verbosity: str = ""


class ReasoningOptions(Strict):
    effort: str = ""
    summary: str = ""  # a thought is always given whole


class ResponsesRequest(TextRequest):
    input: str | list[Item]
    instructions: str | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Annotated[FunctionChoice | AllowedChoice, BY_TYPE] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, object] = {}
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    include: list[Literal["reasoning.encrypted_content"]] = []  # none is ever encrypted
    truncation: Literal["disabled"] = "disabled"
    previous_response_id: object = None
    conversation: object = None

    @field_validator("input", mode="before")
    @classmethod
    def _name_messages(cls, items: Any) -> Any:
        """A message may leave out its type."""
        if not isinstance(items, list):
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    def as_chat(self) -> ChatRequest:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name) is not None:
                cause = f"The server keeps no state, so it has no `{name}`. Send all the earlier items as `input`."
                raise APIError(400, cause, name, "unsupported_parameter")
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        messages += [Message(role="user", content=self.input)] if isinstance(self.input, str) else _messages(self.input)
        if not messages:
            raise APIError(400, "`input` is empty.", "input")
        return ChatRequest(
            **{name: getattr(self, name) for name in TextRequest.model_fields},
            messages=messages,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=ResponseFormat(type=self.text.format.type, json_schema=self.text.format),
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            max_completion_tokens=self.max_output_tokens,
        )


def _messages(items: Sequence[Item]) -> list[Message]:
    """The thought, the text and the calls of one answer are items of their own, and one message of a chat."""
    messages: list[Message] = []

    def answer(is_new: bool) -> Message:
        if is_new or not messages or messages[-1].role != "assistant":
            messages.append(Message(role="assistant"))
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                answer(is_new=True).reasoning_content = _text(item.content)
            case MessageItem(role="assistant"):
                answer(is_new=bool(messages and messages[-1].content)).content = _text(item.content)
            case MessageItem():
                messages.append(Message(role=item.role, content=_text(item.content)))
            case CallItem():
                function = EarlierFunctionCall(name=item.name, arguments=item.arguments)
                message = answer(is_new=False)
                message.tool_calls = [*(message.tool_calls or ()), EarlierToolCall(id=item.call_id, function=function)]
            case ResultItem():
                messages.append(Message(role="tool", tool_call_id=item.call_id, content=_text(item.output)))
    return messages


def _text(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
