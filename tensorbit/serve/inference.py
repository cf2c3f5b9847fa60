"""What a request asks of the model: generations for the batcher, or embeddings."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorbit.models import tasks
from tensorbit.runtime.detokenizer import Detokenizer
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.sampler import Sampling
from tensorbit.serve.limits import APIError, Limits
from tensorbit.serve.replies import EmbeddingBody, embedding_body
from tensorbit.serve.requests import ChatRequest, CompletionRequest, EmbeddingRequest, SamplingRequest, as_batch


def make_generations(runner: Runner, request: ChatRequest | CompletionRequest, limits: Limits) -> list[Generation]:
    """Make a generation for each choice, in order."""
    sampling = _sampling(request, runner.engine.vocabulary)
    prompts: Sequence[str | list[int]]
    if isinstance(request, ChatRequest):
        if request.top_logprobs and not request.logprobs:
            raise APIError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        prompts = [_chat_prompt(runner, request)]
        max_tokens = request.max_completion_tokens or request.max_tokens
        max_tokens = max_tokens or _default_max_tokens(runner, limits, len(prompts[0]))
        top = request.top_logprobs if request.logprobs else None
        scored = None
    else:
        prompts = request.prompts
        max_tokens = request.max_tokens
        top = request.logprobs
        scored = 1 if request.echo and top is not None else None

    max_choices = limits.parallel + limits.queue
    if len(prompts) * request.n > max_choices:
        raise APIError(413, f"A request may ask for {max_choices} choices at most. Split it up.", "n")
    ends = () if request.ignore_eos else runner.ends(chat=isinstance(request, ChatRequest))
    generations = []
    for prompt in prompts:
        ids = runner.encode(prompt) if isinstance(prompt, str) else runner.checked(prompt)
        for choice in range(request.n):
            seed = None if request.seed is None else (request.seed + choice) % (1 << 64)
            text = Detokenizer(runner.vocabulary, ids, request.stop)
            generation = Generation(ids, max_tokens, runner.engine.context, sampling, seed, ends, text, top, scored)
            generations.append(generation)
    return generations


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
    )


def _chat_prompt(runner: Runner, request: ChatRequest) -> list[int]:
    messages = [message.model_dump(exclude_none=True) for message in request.messages]
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
    return runner.encode(messages)


def _default_max_tokens(runner: Runner, limits: Limits, prompt_length: int) -> int:
    """Return the server's limit for a chat, or less if the KV cache would then be too large."""
    capacity = limits.cache_bytes * 1024 // runner.engine.cache_size(1024)
    capacity -= capacity % 32  # an engine may round a capacity up to this
    return max(1, min(limits.max_tokens, capacity - prompt_length))


def embed(runner: Runner, request: EmbeddingRequest, model_name: str, aborted: Callable[[], bool]) -> EmbeddingBody:
    """Embed a request's inputs, a batch at a time, for as long as its client waits."""
    runner.require(tasks.EMBEDDINGS)
    from tensorbit.runtime import encoders

    inputs = as_batch(request.input)
    if texts := [item for item in inputs if isinstance(item, str)]:
        rows = [encoding.ids for encoding in runner.encoder.encode(texts)]
    else:
        rows = [item for item in inputs if not isinstance(item, str)]
    encoders.require_fit(runner.encoder, rows)
    vectors: list[np.ndarray] = []
    for start in range(0, len(rows), encoders.BATCH):
        if aborted():
            break
        batch = [(ids, [0] * len(ids)) for ids in rows[start : start + encoders.BATCH]]
        vectors.extend(encoders.predict(runner.generic_engine, batch))
    return embedding_body(request, vectors, sum(len(ids) for ids in rows), model_name)
