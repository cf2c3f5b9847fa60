"""Tiny random models and texts, and ways to run the workflow on them."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import inline
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tensorbit.artifacts import read_json
from tensorbit.pipeline.graph import Graph
from tensorbit.recipe import parse_recipes
from tensorbit.stages.local import LocalRun

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMON = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None, "initializer_range": 0.1}
LLAMA = {
    **COMMON,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
FAMILIES = {
    "llama": {**LLAMA, "tie_word_embeddings": True},
    "mistral": {**LLAMA, "sliding_window": 6},
    "qwen2": {**LLAMA, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {**LLAMA, "head_dim": 16},
    "gemma2": {**LLAMA, "head_dim": 8, "sliding_window": 5},
    "phi3": LLAMA,
    "smollm3": {**LLAMA, "num_hidden_layers": 4},
    "gemma3_text": {
        **LLAMA,
        "num_hidden_layers": 6,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 5,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "opt": {**COMMON, "hidden_size": 32, "ffn_dim": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gpt2": {**COMMON, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "mixtral": {**LLAMA, "intermediate_size": 40, "num_local_experts": 3},
}
QUICK = {
    "calibration_samples": 8,
    "sequence_length": 16,
    "evaluation_samples": 2,
    "max_tokens": 12,
    "prompt": "Once upon",
    "device": "cpu",
    "shards": 2,
    "probes": "none",
}


def save_tokenizer(folder, chat):
    """One token for each byte, so that characters beyond ASCII span tokens."""
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE if chat else None
    wrapped.save_pretrained(folder)


def long_phi(original_context):
    """The settings of a Phi-4-mini: LongRoPE, on three quarters of each head."""
    factors = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 6]}
    return {
        "family": "phi3",
        "hidden_size": 64,
        "intermediate_size": 96,
        "original_max_position_embeddings": original_context,
        "max_position_embeddings": 4 * original_context,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **factors},
    }


def _in_a_wrapper(config):
    """With a vision tower, as Gemma 3 and Mistral Small 3.1 are published."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {**sizes, "image_size": 28, "patch_size": 14}
    settings = {"text_config": config.to_dict(), "image_token_index": 255}
    settings["tie_word_embeddings"] = config.tie_word_embeddings
    if config.model_type == "gemma3_text":
        return transformers.Gemma3Config(vision_config=vision, mm_tokens_per_image=4, **settings)
    return transformers.Mistral3Config(vision_config={"model_type": "pixtral", "head_dim": 16, **vision}, **settings)


def make_model(
    folder, family="llama", dtype=torch.bfloat16, seed=0, edit=None, save=None, chat=False, wrapped=False, **settings
):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**FAMILIES.get(family, {}), **settings})
    if wrapped:
        model = transformers.AutoModelForImageTextToText.from_config(_in_a_wrapper(config))
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants, which would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
        model.to(dtype)
        if edit:
            edit(model)
    model.save_pretrained(folder, **(save or {}))
    save_tokenizer(folder, chat)
    return folder


def make_vit(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=5, initializer_range=0.1, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_normalize": true, "do_resize": true, "size": 32}')
    return folder


def make_images(folder, count=10):
    folder.mkdir()
    for i in range(count):
        pixels = np.random.default_rng(i).integers(0, 255, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).convert("L" if i == 1 else "RGB").save(folder / f"{i}.{'png' if i % 2 else 'JPG'}")
    return folder


def make_text(path, seed=0, words=600):
    choose = random.Random(seed).choice
    path.write_text(" ".join(choose(["the", "cat", "sat", "on", "a", "mat,", "café", "ran."]) for _ in range(words)))
    return path


def reference(folder):
    is_wrapped = "vision_config" in read_json(Path(folder, "config.json"))
    kind = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


@dataclass
class Run:
    results: Path
    graph: Graph
    ran: list
    made: list

    def folder(self, stage, index=0):
        return self.results / self.graph.of(stage)[index].folder

    def record(self, stage, name):
        return read_json(self.folder(stage) / name)

    @property
    def model(self):
        return self.results / self.graph.outcomes[0].model / "model.tbm"


def words(*flags, **settings):
    config = [f"{key}={','.join(x) if isinstance(x, list) else x}" for key, x in {**QUICK, **settings}.items()]
    return ["run", *map(str, flags), "--config", *config]


def workflow_command(*flags, **settings):
    return [str(BIN / "tensorbit"), *words(*flags, **settings)]


def inline_command(*flags, **settings):
    """For a process that is to be killed: it imports torch once, and not for each job."""
    return [sys.executable, inline.__file__, *words(*flags, **settings)]


def run_jobs(model, results, until=None, flags=(), cwd=None, **settings):
    """Start Snakemake in this process. `ran` lists the rules that it ran, and `made` those that called their stage."""
    flags = "--cores", 2, *(("--until", until) if until else ()), *flags
    with tempfile.TemporaryDirectory() as scratch, chdir(cwd or scratch):
        seen = inline.snakemake(words(*flags, model=model, results=results, **settings))
    return Run(seen.session.results.root, seen.session.graph, seen.ran, seen.made)


def compress(model, results, **settings):
    """The model.tbm alone, from the same jobs without Snakemake, which is quicker."""
    (recipe,) = parse_recipes({**QUICK, "model": str(model), **settings})
    run = LocalRun(recipe, results)
    return run.make(run.graph.of("merge")[0]) / "model.tbm"


def call(command, cwd, check=True, timeout=600, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


@contextmanager
def started(command, cwd, **environment):
    """A running command, which gets `kill -9` at the end, with all of its jobs."""
    with (cwd / "killed.log").open("w") as log:
        options = {"cwd": cwd, "env": {**os.environ, **environment}, "stdout": log, "stderr": log}
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    process.log = cwd / "killed.log"
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.poll() is None and time.monotonic() < deadline, process.log.read_text()[-4000:]
        time.sleep(0.02)
    return found
