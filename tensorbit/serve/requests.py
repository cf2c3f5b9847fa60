"""The bodies of requests. A field that is not listed here is refused by name."""

from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from tensorbit.serve.limits import APIError

# What clients send to say that they want none of a feature.
UNUSED: dict[str, list[object]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
    "tool_choice": ["none"],
    "function_call": ["none"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "best_of": [1],
    "suffix": [""],
}
Count = Annotated[int, Field(ge=0, le=1 << 31)]
Top = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Tokens = Annotated[list[Count], Field(min_length=1)]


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
    user: str = ""  # OpenAI's labels for a caller, which change no answer
    safety_identifier: str = ""
    prompt_cache_key: str = ""


class StreamOptions(Strict):
    include_usage: bool = False


class SamplingRequest(BaseRequest):
    """What a chat and a completion have in common."""

    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    top_k: Count = 0  # these three are not OpenAI's
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    ignore_eos: bool = False


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]]
    name: str | None = None


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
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


class EmbeddingRequest(BaseRequest):
    input: str | Tokens | Annotated[list[str] | list[Tokens], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"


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
    """Name one fault of a body: an unknown field if it has any, or else the first."""
    errors = failure.errors()
    unknown = [error for error in errors if error["type"] == "extra_forbidden"]
    error = unknown[0] if unknown else errors[0]
    # The steps of a path that are no names or indexes stand for the members of a union.
    steps = [str(step) for step in error["loc"] if "[" not in str(step) and step not in ("str", "constrained-str")]
    name = ".".join(steps)[:200] or None
    if unknown:
        return APIError(400, f"`{name}` is not supported. Leave it out.", name, "unsupported_parameter")
    if not name:
        return APIError(400, "Send a JSON object.")
    cause = f"{error['input']!r:.40} is not supported. " if error["type"] == "literal_error" else ""
    return APIError(400, f"`{name}`: {cause}{error['msg']}.", name)
