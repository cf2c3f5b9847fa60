"""Put the probes to a model, with greedy decoding, and record its answers."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise

import torch

from tensorbit.data.probes import Message, Probe
from tensorbit.evaluate.results import Answer, Answers
from tensorbit.evaluate.shipped import open_runtime
from tensorbit.matmul import rough_dtype
from tensorbit.models import residency
from tensorbit.models.batch_generation import BatchRow, SampleToken, generate_batch
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import NO_THINKING, Vocabulary, shared_prefix
from tensorbit.progress import Progress, size
from tensorbit.runtime.engine import Engine, SequenceInput
from tensorbit.runtime.generation import Generation, advance
from tensorbit.runtime.llama import CompiledEngine

QUESTION_TOKENS = 20
INSTRUCTION_TOKENS = 150
JSON_TOKENS = 256
# How each turn is written for a model that cannot chat.
COMPLETION = {"system": "{}\n\n", "user": "Question: {}\nAnswer:", "assistant": " {}\n\n"}
# What such a model writes after a blank line is no answer, and turns on one near-tie that all the probes share.
ANSWER_END = re.compile(r"\nQuestion|(?<=\S)[ \t]*\n[ \t]*\n")
ANSWER_END_TOKENS = 12  # enough to spell it


@dataclass
class _Reply:
    """An answer while it is generated."""

    probe: Probe
    history: list[Message]  # all that the model has seen, up to the user's turn
    rest: list[Message]  # the turns that follow its answer
    prompt: list[int]
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    ended: bool = False

    @property
    def positions(self) -> int:
        return len(self.prompt) + self.max_tokens

    @property
    def done(self) -> bool:
        return self.ended or len(self.tokens) == self.max_tokens

    def add(self, token: int, vocabulary: Vocabulary) -> None:
        """Take the model's next token, which may end the answer."""
        if token in vocabulary.turn_ends:
            self.ended = True
            return
        self.tokens.append(token)
        if not vocabulary.turn:
            self.ended = bool(ANSWER_END.search(vocabulary.tokenizer.decode(self.tokens[-ANSWER_END_TOKENS:])))


def ask(network: Network, probes: list[Probe], label: str, runtime_threads: int | None = None) -> Answers:
    """Answer each probe, or say why they are skipped. `label` names the progress bar.

    With `runtime_threads`, the answers come from the runtime that serves the model. They are skipped wherever the
    dense model's are, even if the packed weights would fit, since there is then nothing to compare them with.
    """
    if not probes:
        return Answers(skipped="`probes` is none")
    if not network.modality.causal:
        return Answers(skipped=f"the model {network.modality.purpose}")
    _choose_precision(network)
    if not residency.fits(network):
        return Answers(skipped=f"the model's {size(residency.weight_bytes(network))} do not fit in memory")

    vocabulary = Vocabulary(network.store)
    conversations = [[*probe.before, Message("user", probe.prompt)] for probe in probes]
    replies = [
        _start_reply(*started, vocabulary, network.context) for started in zip(probes, conversations, strict=True)
    ]
    generate = cache(partial(_generator, network, vocabulary, label, runtime_threads))
    while waiting := [reply for reply in replies if not reply.tokens and not reply.ended]:
        if max(max(reply.prompt) for reply in waiting) >= network.model.config.get_text_config().vocab_size:
            return Answers(skipped="the tokenizer gives tokens that the model lacks")
        if too_long := [reply for reply in waiting if reply.max_tokens < 1]:
            return Answers(skipped=f"{len(too_long)} of them are longer than the model's {network.context} positions")
        generate()(waiting)
        replies = [_next_turn(reply, vocabulary, network.context) if reply.rest else reply for reply in replies]
    return Answers(answers=[_as_answer(reply, vocabulary) for reply in replies], chat=bool(vocabulary.turn))


def _generator(
    network: Network, vocabulary: Vocabulary, label: str, runtime_threads: int | None
) -> Callable[[list[_Reply]], None]:
    """Load the model, and return what completes some replies with it."""
    runner = open_runtime(network, runtime_threads) if runtime_threads else None
    if runner is None:
        residency.load_whole(network)
        return partial(_generate, network, vocabulary, label)
    if isinstance(runner.engine, CompiledEngine):
        return partial(_generate_compiled, network, runner.engine, vocabulary, label)
    # Its own step takes one sequence at a time, so its network, with the packed products, takes the batch.
    return partial(_generate, runner.generic_engine.network, vocabulary, label)


def _choose_precision(network: Network) -> None:
    """On the CPU, fp32 gives the answers that tb-run would. A large model would take several times as long in it."""
    network.precision = torch.float32
    if network.device.type != "cpu" or residency.keeps_stored_type(network) or not residency.fits(network):
        network.precision = rough_dtype(network.device)


def _start_reply(probe: Probe, messages: list[Message], vocabulary: Vocabulary, context: int) -> _Reply:
    """To the first of the user's turns that no answer follows."""
    roles = [message.role for message in messages]
    count = next(index + 1 for index, pair in enumerate(pairwise([*roles, "user"])) if pair == ("user", "user"))
    history, rest = messages[:count], messages[count:]
    prompt = vocabulary.encode(_prompt_text(history, vocabulary), special=not vocabulary.turn)
    max_tokens = QUESTION_TOKENS if probe.answers else INSTRUCTION_TOKENS
    if probe.schema is not None:
        max_tokens = JSON_TOKENS
    if rest:
        max_tokens = INSTRUCTION_TOKENS
    return _Reply(probe, history, rest, prompt, min(max_tokens, context - len(prompt)))


def _prompt_text(messages: list[Message], vocabulary: Vocabulary) -> str:
    if vocabulary.turn:
        return vocabulary.chat([message._asdict() for message in messages], variables=NO_THINKING)
    return "".join(COMPLETION[role].format(content) for role, content in messages)


def _next_turn(reply: _Reply, vocabulary: Vocabulary, context: int) -> _Reply:
    messages = [*reply.history, Message("assistant", _text_of(reply, vocabulary)), *reply.rest]
    return _start_reply(reply.probe, messages, vocabulary, context)


def _text_of(reply: _Reply, vocabulary: Vocabulary) -> str:
    text = vocabulary.tokenizer.decode(reply.tokens)
    return (text if vocabulary.turn else ANSWER_END.split(text)[0]).strip()


def _as_answer(reply: _Reply, vocabulary: Vocabulary) -> Answer:
    prompt, answers, schema, before = reply.probe
    if before:
        prompt = "\n".join(f"{role}: {content}" for role, content in (*before, ("user", prompt)))
    return Answer(
        prompt=prompt, answers=answers, json_schema=schema, text=_text_of(reply, vocabulary), ended=reply.ended
    )


def _generate_compiled(
    network: Network, engine: Engine, vocabulary: Vocabulary, label: str, replies: list[_Reply]
) -> None:
    """Keep many answers running, as the server does. The longest start first, so that none is left to run alone."""
    rows = min(engine.batch, residency.batch_rows(network, max(reply.positions for reply in replies)))
    prefix = shared_prefix([reply.prompt[:-1] for reply in replies])
    donor = engine.cache(len(prefix) + 1)
    for start in range(0, len(prefix), engine.batch):
        engine.step([SequenceInput(donor, list(prefix[start : start + engine.batch]), 0)])

    progress = Progress(label, sum(reply.max_tokens for reply in replies))
    waiting = deque(sorted(replies, key=lambda reply: reply.max_tokens, reverse=True))
    running: dict[Generation, _Reply] = {}
    while waiting or running:
        while waiting and len(running) < rows:
            reply = waiting.popleft()
            generation = Generation(reply.prompt, reply.max_tokens, engine.context)
            generation.cache = engine.cache(generation.capacity, donor, len(prefix))
            running[generation] = reply
        advance(engine, list(running))
        for generation, reply in list(running.items()):
            if generation.error:
                raise generation.error
            if generation.take():
                reply.add(generation.tokens[-1], vocabulary)
                progress.advance()
            if reply.done:
                progress.advance(reply.max_tokens - generation.statistics.tokens)
                del running[generation]


def _generate(network: Network, vocabulary: Vocabulary, label: str, replies: list[_Reply]) -> None:
    batches = _batches(network, replies)
    progress = Progress(label, sum(batch[0].positions for batch in batches))
    for batch in batches:
        for group in _groups_with_a_prefix(batch):
            prefix = shared_prefix([reply.prompt for reply in group])
            rows = [_decode(reply, len(prefix), vocabulary) for reply in group]
            generate_batch(network, prefix, rows, batch[0].positions, on_step=progress.advance)


def _batches(network: Network, replies: list[_Reply]) -> list[list[_Reply]]:
    """Split the replies into batches that fit in memory. The first reply of each is its longest."""
    waiting = sorted(replies, key=lambda reply: reply.positions, reverse=True)
    batches = []
    while waiting:
        rows = residency.batch_rows(network, waiting[0].positions)
        batches.append(waiting[:rows])
        waiting = waiting[rows:]
    return batches


def _groups_with_a_prefix(batch: list[_Reply]) -> list[list[_Reply]]:
    """A batch needs a shared prefix. It has none if the template opens with the user's words."""
    if shared_prefix([reply.prompt for reply in batch]):
        return [batch]
    return [[reply] for reply in batch]


def _decode(reply: _Reply, prefix_length: int, vocabulary: Vocabulary) -> BatchRow:
    yield from reply.prompt[prefix_length:]
    while True:
        token = yield SampleToken(0)
        reply.add(token, vocabulary)
        if reply.done:
            return
        yield token
