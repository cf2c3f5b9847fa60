"""Put the probes to a model, greedily, and note what it says."""

from dataclasses import dataclass, field
from typing import Any

import torch

from tensorbit.data.probes import Probe
from tensorbit.models import residency
from tensorbit.models.batch_generation import BatchRow, SampleToken, generate_batch
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import Vocabulary, shared_prefix
from tensorbit.progress import Progress, size

QUESTION_TOKENS, INSTRUCTION_TOKENS = 20, 150
COMPLETION = "Question: ", "\nAnswer:"  # around a probe, for a model that cannot chat
NEXT_QUESTION = "\nQuestion"


@dataclass
class _Reply:
    prompt: list[int]
    limit: int
    tokens: list[int] = field(default_factory=list)
    ended: bool = False


def ask(network: Network, probes: list[Probe], label: str) -> dict[str, Any]:
    """Either `answers`, one for each probe, or why they were `skipped`."""
    if not probes or not network.modality.causal:
        return {"skipped": f"the model {network.modality.purpose}" if probes else "`probes` is none"}
    rough, network.precision = network.precision, torch.float32
    if not (network.device.type == "cpu" and residency.fits(network)):  # fp32 gives what tb-run would
        network.precision = rough
    if not residency.fits(network):
        return {"skipped": f"the model's {size(residency.weight_bytes(network))} do not fit in memory"}
    vocabulary = Vocabulary(network.store)
    replies = [_prepare(probe, vocabulary, network.context) for probe in probes]
    if max(max(reply.prompt) for reply in replies) >= network.model.config.get_text_config().vocab_size:
        return {"skipped": "the tokenizer gives tokens that the model lacks"}
    if crowded := sum(reply.limit < 1 for reply in replies):
        return {"skipped": f"{crowded} of them are longer than the model's {network.context} positions"}
    residency.load_whole(network)
    _generate(network, vocabulary, sorted(replies, key=lambda reply: -len(reply.prompt) - reply.limit), label)
    answers = []
    for probe, reply in zip(probes, replies, strict=True):
        text = vocabulary.tokenizer.decode(reply.tokens)
        text = text if vocabulary.turn else text.partition(NEXT_QUESTION)[0]
        answers.append({**probe._asdict(), "text": text.strip(), "ended": reply.ended})
    return {"answers": answers, "chat": bool(vocabulary.turn)}


def _prepare(probe: Probe, vocabulary: Vocabulary, context: int) -> _Reply:
    prompt = vocabulary.encode(probe.prompt.join(vocabulary.turn or COMPLETION), special=not vocabulary.turn)
    return _Reply(prompt, min(QUESTION_TOKENS if probe.answers else INSTRUCTION_TOKENS, context - len(prompt)))


def _generate(network: Network, vocabulary: Vocabulary, replies: list[_Reply], label: str) -> None:
    """`replies` come longest first."""
    batches = []
    while replies:
        longest = len(replies[0].prompt) + replies[0].limit
        rows = residency.batch_rows(network, longest)
        batches.append((replies[:rows], longest))
        replies = replies[rows:]
    progress = Progress(label, sum(longest for _, longest in batches))
    for batch, longest in batches:
        prefix = shared_prefix([reply.prompt for reply in batch])
        for alike in [batch] if prefix else ([reply] for reply in batch):  # a template may open with the user's words
            prefix = shared_prefix([reply.prompt for reply in alike])
            scripts = [_answer(reply, len(prefix), vocabulary) for reply in alike]
            generate_batch(network, prefix, scripts, longest, on_step=progress.advance)


def _answer(reply: _Reply, fed: int, vocabulary: Vocabulary) -> BatchRow:
    yield from reply.prompt[fed:]
    while len(reply.tokens) < reply.limit and not reply.ended:
        token = yield SampleToken(0)
        if token in vocabulary.turn_ends:
            reply.ended = True
            return
        reply.tokens.append(token)
        reply.ended = not vocabulary.turn and NEXT_QUESTION in vocabulary.tokenizer.decode(reply.tokens[-12:])
        yield token
