"""The JSON of the server's replies. It is OpenAI's, and for reranking Cohere's and Jina's."""

from typing import NotRequired, TypedDict


class ChatLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["ChatLogprob"]]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]
    refusal: None


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: str
    function: FunctionCall
    index: NotRequired[int]  # in a stream


class AssistantMessage(TypedDict):
    role: NotRequired[str]
    refusal: NotRequired[None]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class Choice(TypedDict):
    index: int
    logprobs: ChatLogprobs | CompletionLogprobs | None
    finish_reason: str | None
    text: NotRequired[str]  # of a completion
    message: NotRequired[AssistantMessage]  # of a chat
    delta: NotRequired[AssistantMessage]  # of a streamed chat


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int
    prompt_tokens_details: NotRequired[dict[str, int]]


class CompletionBody(TypedDict):
    id: str
    object: str
    model: str
    created: int
    usage: NotRequired[Usage | None]
    choices: NotRequired[list[Choice]]


class Embedding(TypedDict):
    object: str
    index: int
    embedding: list[float] | str


class EmbeddingBody(TypedDict):
    object: str
    model: str
    data: list[Embedding]
    usage: Usage


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class RerankBody(TypedDict):
    model: str
    results: list[Ranked]
    usage: Usage
