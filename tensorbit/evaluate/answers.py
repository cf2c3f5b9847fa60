"""Put the probes to a model, with greedy decoding, and record its answers."""

import re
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
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import NO_THINKING, Vocabulary
from tensorbit.progress import Progress, size
from tensorbit.runtime.engine import Engine
from tensorbit.runtime.generation import GREEDY
from tensorbit.runtime.llama import CompiledEngine
from tensorbit.runtime.scheduler import Scheduler, complete_all
from tensorbit.runtime.scripted import Script, ScriptedGeneration, run_in_lockstep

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
    progress = Progress(label, sum(reply.max_tokens for reply in replies))
    longest_first = sorted(replies, key=lambda reply: reply.max_tokens, reverse=True)
    generations = [
        ScriptedGeneration(_counted(reply, vocabulary, progress), reply.positions) for reply in longest_first
    ]
    complete_all(Scheduler(engine, rows), generations)


def _generate(network: Network, vocabulary: Vocabulary, label: str, replies: list[_Reply]) -> None:
    batches = _batches(network, replies)
    progress = Progress(label, sum(batch[0].positions for batch in batches))
    for batch in batches:
        scripts = [_decode(reply, vocabulary) for reply in batch]
        run_in_lockstep(network, scripts, batch[0].positions, after_step=progress.advance)


def _batches(network: Network, replies: list[_Reply]) -> list[list[_Reply]]:
    """Split the replies into batches that fit in memory. The first reply of each is its longest."""
    waiting = sorted(replies, key=lambda reply: reply.positions, reverse=True)
    batches = []
    while waiting:
        rows = residency.batch_rows(network, waiting[0].positions)
        batches.append(waiting[:rows])
        waiting = waiting[rows:]
    return batches


def _counted(reply: _Reply, vocabulary: Vocabulary, progress: Progress) -> Script:
    yield from _decode(reply, vocabulary)
    progress.advance(reply.max_tokens)


def _decode(reply: _Reply, vocabulary: Vocabulary) -> Script:
    yield from reply.prompt
    while True:
        token = yield GREEDY
        reply.add(token, vocabulary)
        if reply.done:
            return
        yield token
