"""Write the passages of tensorbit/data/broad_text.jsonl anew: a model continues the opening of each.

Read what it writes, and cut whatever is offensive. Other passages give other models,
so raise `BROAD_VERSION` in tensorbit/pipeline/texts.py afterwards.
"""

import json
import re

import torch

from benchmarks.common import SMOLLM_LARGE, model_folder
from tensorbit.data.broad_text import PASSAGES_FILE, Passage, read_passages
from tensorbit.models.residency import load_whole
from tensorbit.models.source import open_source
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.scripted import Script, run_in_lockstep
from tensorbit.stages.loading import open_network

PASSAGE_TOKENS = 320
BATCH_ROWS = 81
NEW_DOCUMENT = "<|endoftext|>"
ADDRESS = re.compile(r"(?<=://)(?!localhost)[\w.-]+|(?<=\w@)[\w-]+(?:\.[\w-]+)+", re.ASCII)  # which the model makes up


def write_on(vocabulary: Vocabulary, opening: str, tokens: list[int]) -> Script:
    """Where the model would end the text, it starts a new line."""
    yield vocabulary.added[NEW_DOCUMENT]
    yield from vocabulary.encode(opening, special=False)
    (line_break,) = vocabulary.encode("\n", special=False)
    while True:
        token = yield Sampling(temperature=1.0)
        tokens.append(line_break if token in vocabulary.special else token)
        yield tokens[-1]


@torch.no_grad()
def main() -> None:
    network = open_network(open_source(model_folder(SMOLLM_LARGE)), "auto")
    load_whole(network)
    vocabulary = Vocabulary(network.store)
    passages = read_passages()
    written: list[Passage] = []
    for start in range(0, len(passages), BATCH_ROWS):
        batch = {passage: list[int]() for passage in passages[start : start + BATCH_ROWS]}
        rows = [write_on(vocabulary, passage.opening, tokens) for passage, tokens in batch.items()]
        run_in_lockstep(network, rows, PASSAGE_TOKENS, seed=start)
        for passage, tokens in batch.items():
            text = vocabulary.tokenizer.decode(tokens).rstrip("\ufffd \n")
            written.append(passage._replace(continuation=ADDRESS.sub("example.com", text)))
    lines = [json.dumps(passage._asdict(), ensure_ascii=False) + "\n" for passage in written]
    PASSAGES_FILE.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
