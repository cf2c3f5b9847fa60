"""The bodies of requests. A field that is not listed here is refused by name."""

import re
import uuid
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from tensorbit.runtime.generation import Client
from tensorbit.schemas import Schema, checked_schema
from tensorbit.serve.limits import APIError

# What clients send to say that they want none of a feature.
UNUSED: dict[str, list[object]] = {
    "functions": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
    "function_call": ["none"],
    "modalities": [["text"]],
    "best_of": [1],
    "suffix": [""],
    "background": [False],
}
MAX_STOPS = 64
MAX_TOOLS = 128
MAX_INPUTS = 2048  # texts to embed or to rank
UNION_MEMBER = re.compile(r"\[|^(constrained-)?str$")  # a step in the path of a fault that is no name or index
BY_TYPE = Field(discriminator="type")
Count = Annotated[int, Field(ge=0, le=1 << 31)]
Top = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Tokens = Annotated[list[Count], Field(min_length=1)]
ToolName = Annotated[str, Field(pattern="^[A-Za-z0-9_.-]{1,128}$")]


class Strict(BaseModel):
    """A JSON object with no unknown fields, and no conversion of types."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_unused(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None and value not in UNUSED.get(key, ())}


class BaseRequest(Strict):
    model: str | None = None
    user: str = ""  # OpenAI's labels for a caller or a request, which change no answer
    safety_identifier: str = ""
    prompt_cache_retention: str = ""
    service_tier: str = ""
    metadata: dict[str, object] = {}
    store: bool = False  # nothing is stored
    prompt_cache_key: str = ""

    @cached_property
    def client(self) -> Client:
        return Client(key=self.prompt_cache_key) if self.prompt_cache_key else Client(request=uuid.uuid4().hex)


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # there never is any


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is
    json_schema: object = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def checked_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise APIError(400, "A `response_format` of this type needs a `json_schema`.", "response_format")
        return checked_schema(self.json_schema.json_schema)


class TextRequest(BaseRequest):
    """What all the requests for text have in common."""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    top_k: Count = 0  # these four are not OpenAI's
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    ignore_eos: bool = False


class SamplingRequest(TextRequest):
    """What a chat and a completion have in common."""

    n: Annotated[int, Field(ge=1, le=128)] = 1
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    response_format: ResponseFormat = ResponseFormat()


class Function(Strict):
    name: ToolName
    description: str = ""
    parameters: Schema = {}
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: ToolName


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class ToolSubset(Strict):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class EarlierFunctionCall(Strict):
    model_config = ConfigDict(extra="ignore")  # clients send back what they added to our reply
    name: str
    arguments: str | dict[str, object] = "{}"


class EarlierToolCall(Strict):
    model_config = ConfigDict(extra="ignore")
    id: str | None = None
    type: Literal["function"] = "function"
    function: EarlierFunctionCall


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as vLLM and Ollama call it
    tool_calls: list[EarlierToolCall] | None = None
    tool_call_id: str | None = None
    parsed: object = None  # which OpenAI's client adds to our reply


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Annotated[NamedTool | AllowedTools, BY_TYPE] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, object] = {}
    reasoning_effort: str = ""  # for a template that takes it
    verbosity: str = ""  # a hint to OpenAI's own models, which changes no answer here
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Top = 0


class CompletionRequest(SamplingRequest):
    prompt: str | Tokens | Annotated[list[str] | list[Tokens], Field(min_length=1)]
    max_tokens: Count = 16
    logprobs: Top | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[str] | list[list[int]]:
        return as_batch(self.prompt)


class EncoderRequest(BaseRequest):
    truncate: bool | None = None  # None leaves it to the server's flag


class EmbeddingRequest(EncoderRequest):
    input: str | Tokens | Annotated[list[str] | list[Tokens], Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Count, Field(ge=1)] | None = None


class Document(Strict):
    text: str


class RerankRequest(EncoderRequest):
    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[Count, Field(ge=1)] | None = None
    return_documents: bool = True


def as_batch(inputs: str | list[int] | list[str] | list[list[int]]) -> list[str] | list[list[int]]:
    """Wrap one string, or one list of tokens, in a list. A list of them stays as it is."""
    is_single = isinstance(inputs, str) or isinstance(inputs[0], int)
    return cast(list[str] | list[list[int]], [inputs] if is_single else inputs)


RequestT = TypeVar("RequestT", bound=BaseRequest)


def parse(kind: type[RequestT], body: bytes) -> RequestT:
    try:
        return kind.model_validate(from_json(body))
    except ValidationError as error:
        raise _explain(error) from None
    except ValueError as error:
        raise APIError(400, f"The body is not valid JSON: {error}.") from None


def _explain(failure: ValidationError) -> APIError:
    """Name one fault of a body: an unknown `type` or field if it has any, or else the first.

    A field that takes several types has a fault for each of them. "Too long" then says more than "not a string".
    """
    errors = failure.errors()
    unknown = [error for error in errors if error["type"] == "extra_forbidden"]
    first_field = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    of_the_right_type = [error for error in first_field if not error["type"].endswith("_type")]
    of_an_unknown_kind = [error for error in first_field if error["loc"][-1:] == ("type",)]
    error = (of_an_unknown_kind or unknown or of_the_right_type or first_field)[0]
    steps = [str(step) for step in error["loc"] if not UNION_MEMBER.search(str(step))]
    name = ".".join(steps)[:200] or None
    if error in unknown:
        return APIError(400, f"`{name}` is not supported. Leave it out.", name, "unsupported_parameter")
    if not name:
        return APIError(400, "Send a JSON object.")
    cause = f"{error['input']!r:.40} is not supported. " if error["type"] == "literal_error" else ""
    return APIError(400, f"`{name}`: {cause}{error['msg']}.", name)
