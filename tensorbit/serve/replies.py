"""Answers in OpenAI's shapes, whole or in chunks."""

import base64
import time
import uuid
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from tensorbit.models.token_bytes import TokenBytes
from tensorbit.runtime.generation import Generation, TokenLogprob, TokenOutput
from tensorbit.serve.requests import ChatRequest, CompletionRequest, EmbeddingRequest

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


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


class AssistantMessage(TypedDict):
    role: NotRequired[str]
    refusal: NotRequired[None]
    content: str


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


class Reply:
    """The answer to one request for a chat or a completion."""

    def __init__(
        self,
        request: ChatRequest | CompletionRequest,
        generations: Sequence[Generation],
        model_name: str,
        token_bytes: TokenBytes,
    ) -> None:
        self.request = request
        self.generations = generations
        self._token_bytes = token_bytes
        self._text_offsets: dict[int, int] = {}  # in the text of each choice that has begun
        if isinstance(request, ChatRequest):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            prefix = "cmpl"
            kind = "text_completion"
        self._header = CompletionBody(
            id=f"{prefix}-{uuid.uuid4().hex}", object=kind, model=model_name, created=int(time.time())
        )
        if request.stream_options.include_usage:
            self._header["usage"] = None

    def body(self, choices: list[Choice], with_usage: bool = False) -> CompletionBody:
        """Return the whole answer, or one chunk of a stream."""
        body = self._header.copy()
        body["choices"] = choices
        if with_usage:
            body["usage"] = self._usage()
        return body

    def choice(self, index: int, outputs: list[TokenOutput], finished: bool) -> Choice:
        """Return what these outputs add to one choice."""
        generation = self.generations[index]
        is_first = index not in self._text_offsets
        self._text_offsets.setdefault(index, 0)
        text = "".join(output.text for output in outputs)
        logprobs = [output.logprob for output in outputs if output.logprob]
        choice = Choice(index=index, logprobs=None, finish_reason=None)
        if finished:
            choice["finish_reason"] = "stop" if generation.statistics.stopped in ("end", "stop") else "length"

        if isinstance(self.request, CompletionRequest):
            prompt = self._prompt_text(self.request, index) if is_first else ""
            echo = is_first and self.request.echo
            if generation.top is not None:
                if not echo:
                    self._text_offsets[index] += len(prompt)
                choice["logprobs"] = self._completion_logprobs(index, logprobs, echo)
            choice["text"] = prompt + text if echo else text
            return choice

        if generation.top is not None:
            choice["logprobs"] = self._chat_logprobs(logprobs)
        message = AssistantMessage(content=text)
        if is_first:
            message = AssistantMessage(role="assistant", refusal=None, content=text)
        if self.request.stream:
            choice["delta"] = message
        else:
            choice["message"] = message
        return choice

    def _prompt_text(self, request: CompletionRequest, index: int) -> str:
        prompt = request.prompts[index // request.n]
        return prompt if isinstance(prompt, str) else self._token_bytes.text(*prompt)

    def _chat_logprob(self, token: int, logprob: float) -> ChatLogprob:
        return ChatLogprob(
            token=self._token_bytes.text(token), logprob=max(logprob, MIN_LOGPROB), bytes=list(self._token_bytes(token))
        )

    def _chat_logprobs(self, logprobs: list[TokenLogprob]) -> ChatLogprobs:
        content = []
        for token, logprob, top in logprobs:
            item = self._chat_logprob(token, logprob)
            item["top_logprobs"] = [self._chat_logprob(*other) for other in top]
            content.append(item)
        return ChatLogprobs(content=content, refusal=None)

    def _completion_logprobs(self, index: int, logprobs: list[TokenLogprob], echo: bool) -> CompletionLogprobs:
        columns = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])

        def add(token: int, logprob: float | None, top: dict[str, float] | None) -> None:
            text = self._token_bytes.text(token)
            columns["tokens"].append(text)
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._text_offsets[index])
            self._text_offsets[index] += len(text)

        if echo:
            generation = self.generations[index]
            add(generation.prompt[0], None, None)  # nothing predicts the first token
            logprobs = generation.scores + logprobs
        for token, logprob, top in logprobs:
            by_text: dict[str, float] = {}
            for other, value in (*top, (token, logprob)):
                by_text.setdefault(self._token_bytes.text(other), max(value, MIN_LOGPROB))
            add(token, max(logprob, MIN_LOGPROB), by_text)
        return columns

    def _usage(self) -> Usage:
        statistics = [generation.statistics for generation in self.generations]
        per_prompt = statistics[:: self.request.n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(counts.prompt_tokens for counts in per_prompt)
        completion_tokens = sum(counts.tokens for counts in statistics)
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
            prompt_tokens_details={"cached_tokens": sum(counts.cached_tokens for counts in per_prompt)},
        )


def embedding_body(request: EmbeddingRequest, vectors: list[np.ndarray], tokens: int, model_name: str) -> EmbeddingBody:
    data = []
    for index, vector in enumerate(vectors):
        value = base64.b64encode(vector.data).decode() if request.encoding_format == "base64" else vector.tolist()
        data.append(Embedding(object="embedding", index=index, embedding=value))
    usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
    return EmbeddingBody(object="list", model=model_name, data=data, usage=usage)
