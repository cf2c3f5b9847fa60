"""Real llama.cpp, and tiny models whose tokenizers it takes."""

import os
import shutil
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import converter
import gguf
import httpx
import numpy as np
import pytest
import tiny
import torch
from tokenizer_families import AWKWARD, IDS, make_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 96, **IDS}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
# The architecture, its tokenizer, and what else it tries.
FAMILIES = {
    "llama2": ("llama", "llama2", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "llama3": ("llama", "llama3", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": False}),
    "smollm": ("llama", "smollm", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", "mistral", {"sliding_window": None}),
    "nemo": ("mistral", "tekken", {"sliding_window": 256, "head_dim": 32}),
    "qwen2": ("qwen2", "qwen", {"use_sliding_window": False, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3": ("qwen3", "qwen", {"head_dim": 32}),
    "smollm3": ("smollm3", "llama3", {}),
    "gemma3": ("gemma3_text", "gemma", {}),
    "phi3": ("phi3", "llama2", {}),
    "phi4-mini": ("phi3", "gpt-4o", {key: x for key, x in tiny.long_phi(512).items() if key != "family"}),
    "wrapped gemma3": ("gemma3_text", "gemma", {"wrapped": True}),
    "wrapped mistral": ("mistral", "tekken", {"wrapped": True, "sliding_window": None, "head_dim": 16}),
}


def programs():
    """The folder that has them."""
    places = f"{tiny.ROOT / '.peers/llama-tools/bin'}{os.pathsep}{os.environ['PATH']}"
    found = shutil.which("llama-results", path=places)
    if not found:
        assert not os.environ.get("REQUIRE_LLAMA_CPP"), "llama.cpp is not installed"
        pytest.skip("llama.cpp is not installed: `make .peers/llama-tools/bin/llama-results` gets conda-forge's")
    return Path(found).parent


def make_source(folder, name, **sizes):
    family, tokenizer, settings = FAMILIES[name]
    tiny.make_model(folder, family, **SIZES | settings | sizes)
    template = CHATML if tokenizer in ("qwen", "smollm") else "{{ bos_token }}" + CHATML
    make_tokenizer(tokenizer, template, special=["<|im_start|>", "<|im_end|>"]).save_pretrained(folder)
    return folder


def logits_in(llama_cpp, file, text):
    """Its tokens for the text, and its logits after each."""
    results = file.with_name("results.gguf")
    precise = "--ctx-size", 256, "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"
    llama_cpp("llama-results", "--model", file, "--prompt", text, "--output", results, "--threads", 1, *precise)
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return torch.tensor(tensors["tokens"]).long().view(1, -1), tensors["logits"].reshape(tensors["tokens"].size, -1)


@torch.no_grad()
def relative_error(llama_cpp, file, checkpoint):
    tokens, logits = logits_in(llama_cpp, file, " ".join(AWKWARD[:2]))
    wanted = tiny.reference(checkpoint)(tokens).logits[0].numpy()
    return np.std(logits - wanted) / np.std(wanted)


def types_in(file):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) == 2}


@contextmanager
def serving(command, folder, ready, **environment):
    """A client of a server on this machine. "{port}" in its words and its environment stands for a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(word).replace("{port}", str(port)) for word in command]
    environment = {key: str(value).replace("{port}", str(port)) for key, value in environment.items()}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def is_ready():
        with suppress(httpx.TransportError):
            return client.get(ready).is_success

    with client, tiny.started(command, folder, **environment) as process:
        tiny.wait_for(process, is_ready)
        yield client


def llama_server(file):
    words = ["--model", file, "--host", "127.0.0.1", "--port", "{port}", "--threads", 1, "--no-warmup", "--offline"]
    return serving([programs() / "llama-server", *words], file.parent, "/health")


def convert(jobs):
    """Each job is a folder, the file that llama.cpp's converter is to write, and llama.cpp's name for its splitter."""
    if not converter.HOME.is_dir():
        assert not os.environ.get("REQUIRE_LLAMA_CPP"), "llama.cpp's converter is not installed"
        pytest.skip("llama.cpp's converter is not installed: `make .peers/converter/convert_hf_to_gguf.py` gets it")
    tiny.call([sys.executable, converter.__file__, *("=".join(map(str, job)) for job in jobs)], tiny.ROOT)
