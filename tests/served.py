"""Servers on loopback, and models whose answers are known."""

import re
import socket
import threading
from contextlib import contextmanager
from itertools import pairwise

import httpx2
import openai
import tiny
import torch
from tokenizer_families import IDS, make_tokenizer

from tensorbit.formats.opening import open_runnable
from tensorbit.runtime.runner import Runner
from tensorbit.serve.app import make_app
from tensorbit.serve.limits import Limits
from tensorbit.serve.server import Server

KEY = "a-test-key"


def _client(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    client.raw = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)
    return client


@contextmanager
def serving(model, folder, *flags, log_lines=1, **environment):
    """`tensorbit serve` in a process of its own."""
    command = tiny.BIN / "tensorbit", "serve", "--model", model, "--port=0", "--name=m", "--threads=1", *flags
    with tiny.started(command, folder, TENSORBIT_API_KEY=KEY, **environment) as process:
        client = _client(
            tiny.wait_for(process, lambda: re.search(r"http://127\.0\.0\.1:\d+", process.log.read_text()))[0]
        )
        client.process = process
        yield client
        assert process.log.read_text().count("\n") == log_lines  # no prompt, key or traceback


@contextmanager
def serving_here(model, **limits):
    """The same server in a thread, which starts sooner."""
    runner = Runner(open_runnable(model), threads=1)
    server = Server(make_app(runner, "m", Limits(**limits), KEY), shutdown_seconds=60)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        client = _client(f"http://127.0.0.1:{listener.getsockname()[1]}")
        client.runner = runner
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(60)


def scripted_model(folder, family, template, chains, special=()):
    """A Llama in which each token of a chain follows the one before it. One that the tokenizer lacks is added."""
    known = {*make_tokenizer(family).get_vocab(), *special}
    added = sorted({piece for chain in chains for piece in chain} - known)
    tokenizer = make_tokenizer(family, template, special, added)

    def script(model):
        for block in model.model.layers:
            block.self_attn.o_proj.weight.zero_()
            block.mlp.down_proj.weight.zero_()
        table = model.model.embed_tokens.weight.normal_()
        model.lm_head.weight.mul_(0.1)
        for pair in {pair for chain in chains for pair in pairwise(chain)}:
            before, after = tokenizer.convert_tokens_to_ids(pair)
            model.lm_head.weight[after] += table[before]

    sizes = IDS | {"vocab_size": 544, "hidden_size": 64, "max_position_embeddings": 2048}
    tiny.make_model(folder, dtype=torch.bfloat16, edit=script, tie_word_embeddings=False, **sizes)
    tokenizer.save_pretrained(folder)
    return folder
