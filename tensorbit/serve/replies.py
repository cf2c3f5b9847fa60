"""Write what the model generates as the reply to a chat or a completion."""

import json
import secrets
import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorbit.models.token_bytes import TokenBytes
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.detokenizer import Detokenizer
from tensorbit.runtime.generation import Generation, TokenLogprob, TokenOutput
from tensorbit.serve.chat import Chat
from tensorbit.serve.limits import APIError
from tensorbit.serve.requests import ChatRequest, CompletionRequest
from tensorbit.serve.shapes import (
    AssistantMessage,
    ChatLogprob,
    ChatLogprobs,
    Choice,
    CompletionBody,
    CompletionLogprobs,
    FunctionCall,
    ToolCall,
    Usage,
)

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
CALL_ID_LENGTH = 9  # Mistral's templates refuse any other


class Update(NamedTuple):
    """What the batcher's thread hands to the event loop."""

    choice: int
    outputs: list[TokenOutput]
    finished: bool


def server_sent_event(body: object) -> str:
    return f"data: {json.dumps(body)}\n\n"


class Reply:
    """The answer to one request, whole or in chunks."""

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
        self._begun: set[int] = set()  # the choices that have sent something
        if isinstance(request, ChatRequest):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            prefix = "cmpl"
            kind = "text_completion"
        self.header = CompletionBody(
            id=f"{prefix}-{uuid.uuid4().hex}", object=kind, model=model_name, created=int(time.time())
        )
        if request.stream_options.include_usage:
            self.header["usage"] = None

    def whole(self, updates: Sequence[Update]) -> CompletionBody:
        in_order = sorted(updates, key=lambda update: update.choice)
        return self._body([self.choice(*update) for update in in_order], with_usage=True)

    def first_events(self) -> Iterator[str]:
        yield from ()

    def events(self, update: Update) -> Iterator[str]:
        if update.outputs:
            yield server_sent_event(self._body([self.choice(update.choice, update.outputs, finished=False)]))
        if update.finished:
            yield server_sent_event(self._body([self.choice(update.choice, [], finished=True)]))

    def last_events(self) -> Iterator[str]:
        if self.request.stream_options.include_usage:
            yield server_sent_event(self._body([], with_usage=True))
        yield "data: [DONE]\n\n"

    def error_event(self, error: APIError) -> str:
        return server_sent_event(error.body())

    def _body(self, choices: list[Choice], with_usage: bool = False) -> CompletionBody:
        """Return the whole answer, or one chunk of a stream."""
        body = self.header.copy()
        body["choices"] = choices
        if with_usage:
            body["usage"] = self._usage()
        return body

    def choice(self, index: int, outputs: list[TokenOutput], finished: bool) -> Choice:
        """Return what these outputs add to one choice."""
        choice = Choice(index=index, logprobs=None, finish_reason=None)
        if finished:
            stopped = self.generations[index].statistics.stopped
            choice["finish_reason"] = "stop" if stopped in ("end", "stop") else "length"
        self._fill(choice, outputs, is_first=index not in self._begun)
        self._begun.add(index)
        return choice

    def _fill(self, choice: Choice, outputs: list[TokenOutput], is_first: bool) -> None:
        raise NotImplementedError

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


class ChatReply(Reply):
    def __init__(self, chat: Chat, generations: Sequence[Generation], model_name: str, token_bytes: TokenBytes) -> None:
        super().__init__(chat.request, generations, model_name, token_bytes)
        self._parsers = [chat.parser() for _ in generations]

    def _fill(self, choice: Choice, outputs: list[TokenOutput], is_first: bool) -> None:
        generation = self.generations[choice["index"]]
        if generation.top is not None:
            logprobs = [output.logprob for output in outputs if output.logprob]
            choice["logprobs"] = self._logprobs([item for item in logprobs if item.token not in generation.ends])

        text = "".join(output.text for output in outputs)
        parts = self._parsers[choice["index"]].add(text, finished=bool(choice["finish_reason"]))
        message = AssistantMessage(content=parts.content)
        if is_first:
            message = AssistantMessage(role="assistant", refusal=None, content=parts.content)
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["content"] = parts.content or None
            message["tool_calls"] = [self._tool_call(place, *call) for place, call in enumerate(parts.calls)]
            if choice["finish_reason"] == "stop":
                choice["finish_reason"] = "tool_calls"
        if self.request.stream:
            choice["delta"] = message
        else:
            choice["message"] = message

    def _tool_call(self, place: int, name: str, arguments: str) -> ToolCall:
        call_id = secrets.token_hex(CALL_ID_LENGTH)[:CALL_ID_LENGTH]
        call = ToolCall(id=call_id, type="function", function=FunctionCall(name=name, arguments=arguments))
        if self.request.stream:
            call["index"] = place
        return call

    def _logprob(self, token: int, logprob: float) -> ChatLogprob:
        return ChatLogprob(
            token=self._token_bytes.text(token), logprob=max(logprob, MIN_LOGPROB), bytes=list(self._token_bytes(token))
        )

    def _logprobs(self, logprobs: list[TokenLogprob]) -> ChatLogprobs:
        content = []
        for token, logprob, top in logprobs:
            item = self._logprob(token, logprob)
            item["top_logprobs"] = [self._logprob(*other) for other in top]
            content.append(item)
        return ChatLogprobs(content=content, refusal=None)


class PromptText(NamedTuple):
    text: str
    offsets: list[int]  # where each token starts in it

    @classmethod
    def of(cls, prompt: str | list[int], vocabulary: Vocabulary) -> "PromptText":
        if isinstance(prompt, str):
            starts = [start for start, _ in vocabulary.tokenizer.encode(prompt).offsets] or [0]
            return cls(prompt, list(accumulate(starts, max)))  # a token that the tokenizer adds has no place
        detokenizer = Detokenizer(vocabulary, shown=vocabulary.special)
        pieces = []
        offsets = []
        for token in prompt:
            pieces.append(detokenizer.add(token))
            offsets.append(detokenizer.offset)
        return cls("".join(pieces) + detokenizer.finish(), offsets)


class CompletionReply(Reply):
    request: CompletionRequest

    def __init__(
        self,
        request: CompletionRequest,
        generations: Sequence[Generation],
        model_name: str,
        token_bytes: TokenBytes,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__(request, generations, model_name, token_bytes)
        self._prompts: list[PromptText] = []
        if request.echo or request.logprobs is not None:  # nothing else needs them, and they tokenize again
            self._prompts = [PromptText.of(prompt, vocabulary) for prompt in request.prompts]

    def _fill(self, choice: Choice, outputs: list[TokenOutput], is_first: bool) -> None:
        generation = self.generations[choice["index"]]
        choice["text"] = "".join(output.text for output in outputs)
        if not self._prompts:
            return
        prompt = self._prompts[choice["index"] // self.request.n]
        echo = is_first and self.request.echo
        if echo:
            choice["text"] = prompt.text + choice["text"]
        if generation.top is None:
            return
        columns = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        if echo:
            first = self._token_bytes.text(generation.prompt[0])  # which nothing predicts
            columns = CompletionLogprobs(tokens=[first], token_logprobs=[None], top_logprobs=[None], text_offset=[0])
            for score, offset in zip(generation.scores, prompt.offsets[1:], strict=False):
                self._add(columns, score, offset)
        for output in outputs:
            if output.logprob:  # the end token has one too, since lm-evaluation-harness drops the last
                self._add(columns, output.logprob, len(prompt.text) + output.offset)
        choice["logprobs"] = columns

    def _add(self, columns: CompletionLogprobs, score: TokenLogprob, offset: int) -> None:
        by_text: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            by_text.setdefault(self._token_bytes.text(token), max(logprob, MIN_LOGPROB))
        columns["tokens"].append(self._token_bytes.text(score.token))
        columns["token_logprobs"].append(max(score.logprob, MIN_LOGPROB))
        columns["top_logprobs"].append(by_text)
        columns["text_offset"].append(offset)
