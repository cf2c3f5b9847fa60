"""From a request to its generations."""

from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.text import Text
from tensorbit.serve.limits import Limits
from tensorbit.serve.refusal import Refusal
from tensorbit.serve.requests import Chat, Completion


def plan(model: Runner, asked: Chat | Completion, limits: Limits) -> list[Generation]:
    """One for each choice, in order."""
    bias = {int(token): value for token, value in asked.logit_bias.items()}
    if max(bias, default=0) >= model.engine.vocabulary:
        raise Refusal(400, f"The model lacks token {max(bias)}.", "logit_bias")
    penalties = asked.repetition_penalty, asked.presence_penalty, asked.frequency_penalty
    sampling = Sampling(asked.temperature, asked.top_k, max(asked.top_p, 1e-9), *penalties, bias)
    scored = None
    if isinstance(asked, Chat):
        if asked.top_logprobs and not asked.logprobs:
            raise Refusal(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        prompts, top = [_chat_prompt(model, asked)], asked.top_logprobs if asked.logprobs else None
        fitting = limits.cache_bytes * 1024 // model.engine.cache_size(1024) // 32 * 32 - len(prompts[0])
        count = asked.max_completion_tokens or asked.max_tokens or max(1, min(limits.max_tokens, fitting))
    else:
        prompts, top, count = asked.prompts, asked.logprobs, asked.max_tokens
        scored = 1 if asked.echo and top is not None else None
    if len(prompts) * asked.n > (most := limits.parallel + limits.queue):
        raise Refusal(413, f"A request may ask for {most} choices at most. Split it up.", "n")
    prompts = [model.encode(x) if isinstance(x, str) else model.checked(x) for x in prompts]
    ends = () if asked.ignore_eos else model.ends(isinstance(asked, Chat))
    seeds = [None if asked.seed is None else (asked.seed + choice) % (1 << 64) for choice in range(asked.n)]
    context, vocabulary = model.engine.context, model.vocabulary
    return [
        Generation(ids, count, context, sampling, seed, ends, Text(vocabulary, ids, asked.stop), top, scored)
        for ids in prompts
        for seed in seeds
    ]


def _chat_prompt(model: Runner, asked: Chat) -> list[int]:
    messages = [message.model_dump(exclude_none=True) for message in asked.messages]
    return model.encode([{**x, "role": "system"} if x["role"] == "developer" else x for x in messages])
