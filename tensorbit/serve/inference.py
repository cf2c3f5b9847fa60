"""Turn a request for text into generations for the batcher, and the reply that they will fill."""

from collections.abc import Callable
from functools import cached_property, partial

from tensorbit.models.token_bytes import TokenBytes
from tensorbit.runtime.constraint import Constraint, json_grammar
from tensorbit.runtime.detokenizer import Detokenizer
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.sampler import Sampling
from tensorbit.serve.chat import Chat
from tensorbit.serve.limits import APIError, Limits
from tensorbit.serve.replies import ChatReply, CompletionReply, Reply
from tensorbit.serve.requests import ChatRequest, CompletionRequest, SamplingRequest


class Inference:
    def __init__(self, runner: Runner, model_name: str, limits: Limits) -> None:
        self.runner = runner
        self.model_name = model_name
        self.limits = limits

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self.runner.vocabulary.tokenizer)

    def chat(self, request: ChatRequest) -> ChatReply:
        if request.top_logprobs and not request.logprobs:
            raise APIError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        self._require_few(request.n)
        chat = Chat(self.runner, request)
        max_tokens = request.max_completion_tokens or request.max_tokens or self._default_max_tokens(len(chat.prompt))
        generations = self._choices(
            request,
            chat.prompt,
            max_tokens,
            self.runner.ends(chat=True),
            partial(Detokenizer, self.runner.vocabulary, shown=chat.shown_tokens),
            chat.constraint(),
            top=request.top_logprobs if request.logprobs else None,
        )
        return ChatReply(chat, generations, self.model_name, self.token_bytes)

    def complete(self, request: CompletionRequest) -> Reply:
        runner = self.runner
        self._require_few(len(request.prompts) * request.n)
        schema = request.response_format.checked_schema()
        constraint = None if schema is None else runner.grammars.compile(json_grammar(schema))
        generations = []
        for prompt in request.prompts:
            ids = runner.encode(prompt) if isinstance(prompt, str) else runner.checked(prompt)
            generations += self._choices(
                request,
                ids,
                request.max_tokens,
                runner.ends(chat=False),
                partial(Detokenizer, runner.vocabulary, ids),
                constraint,
                top=request.logprobs,
                scored=1 if request.echo and request.logprobs is not None else None,
            )
        return CompletionReply(request, generations, self.model_name, self.token_bytes, runner.vocabulary)

    def _choices(
        self,
        request: SamplingRequest,
        prompt: list[int],
        max_tokens: int,
        ends: set[int],
        detokenizer: Callable[..., Detokenizer],
        constraint: Constraint | None,
        top: int | None,
        scored: int | None = None,
    ) -> list[Generation]:
        """Make the generations of one prompt."""
        engine = self.runner.engine
        sampling = _sampling(request, engine.vocabulary)
        stop = request.stop
        if constraint:  # then only the grammar ends an answer, so that one which ends is valid
            ends = constraint.ends
            stop = []
        elif request.ignore_eos:
            ends = set()
        generations = []
        for choice in range(request.n):
            seed = None if request.seed is None else (request.seed + choice) % (1 << 64)
            text = detokenizer(stop=stop)
            generation = Generation(prompt, max_tokens, engine.context, sampling, seed, ends, text, top, scored)
            generation.constraint = constraint.copy() if constraint else None
            generation.client = request.client
            generations.append(generation)
        return generations

    def _require_few(self, choices: int) -> None:
        max_choices = self.limits.parallel + self.limits.queue
        if choices > max_choices:
            raise APIError(413, f"A request may ask for {max_choices} choices at most. Split it up.", "n")

    def _default_max_tokens(self, prompt_length: int) -> int:
        """Return the server's limit for a chat, or less if the KV cache would then be too large."""
        capacity = self.limits.cache_bytes * 1024 // self.runner.cache_size(1024)
        capacity -= capacity % 32  # an engine may round a capacity up to this
        return max(1, min(self.limits.max_tokens, capacity - prompt_length))


def _sampling(request: SamplingRequest, vocabulary_size: int) -> Sampling:
    logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
    if max(logit_bias, default=0) >= vocabulary_size:
        raise APIError(400, f"The model lacks token {max(logit_bias)}.", "logit_bias")
    return Sampling(
        temperature=request.temperature,
        top_k=request.top_k,
        top_p=max(request.top_p, 1e-9),  # OpenAI allows 0, which keeps the likeliest token
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=logit_bias,
        min_p=request.min_p,
    )
