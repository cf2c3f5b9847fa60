"""tb-run and `tensorbit.load`, against transformers."""

import sys

import numpy as np
import pytest
import tiny
import torch
import transformers
import twins
from safetensors.torch import load_file, save_file

import tensorbit
from tensorbit.dtypes import to_numpy, to_torch
from tensorbit.encodings import Entry, encode
from tensorbit.formats.writer import write_container
from tensorbit.pattern import Pattern
from tensorbit.runtime.engine import replay
from tensorbit.runtime.llama import CompiledEngine
from tensorbit.runtime.sampler import Sampling

OLD = {"original_max_position_embeddings": 64}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **OLD},
    "yarn": {"factor": 4.0, **OLD},
}
CASES = {
    **{
        kind: ({"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **rope}}, "2:4")
        for kind, rope in ROPES.items()
    },
    "biases": ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, "2:4"),
    "fp16": ({"dtype": torch.float16}, "2:4"),
    "fp32, wide heads": ({"dtype": torch.float32, "head_dim": 88}, "2:4"),
    "window": ({"family": "mistral", "sliding_window": 37}, "3:8"),
    "some windows": (
        {"family": "mistral", "layer_types": ["full_attention", "sliding_attention"], "head_dim": 8},
        "2:4",
    ),
    "enough key heads for a task each": ({"num_attention_heads": 4, "num_key_value_heads": 4}, "2:4"),
    "some layers dense": ({"family": "qwen3"}, "8:16"),
    "blocks without RoPE": ({"family": "smollm3"}, "2:4"),
    "output norms": ({"family": "gemma3_text", "query_pre_attn_scalar": 5}, "2:4"),
    "fused layers": ({"family": "phi3", "intermediate_size": 80, "sliding_window": 37}, "2:4"),
    "a part of each head, past LongRoPE's context": (tiny.long_phi(128), "3:8"),
    "in a wrapper": ({"wrapped": True}, "2:4"),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_compiled_step_matches_transformers(case, cli, tmp_path):
    settings, sparsity = CASES[case]
    source = tiny.make_model(tmp_path / "source", **settings)
    file = tiny.compress(source, tmp_path / "results", method="magnitude", sparsity=sparsity)
    cli("export", file, "--output", tmp_path / "hf")
    tokens = np.random.default_rng(0).integers(256, size=150).tolist()
    expected = tiny.reference(tmp_path / "hf")(torch.tensor([tokens])).logits[0, 130:].numpy()
    for threads in (1, 3):
        engine = tensorbit.load(file, threads=threads)._runner.engine
        assert isinstance(engine, CompiledEngine)
        logits = replay(engine, tokens[:131], tokens[131:])
        assert np.abs(logits - expected).max() < 1e-4 * np.ptp(expected)  # fp32 sums in another order


# Bits and pattern. Each matrix of integers has its own factors, and the second block swaps which ones are floats.
MIXED = {
    "0.self_attn.q_proj": (4, Pattern(2, 4)),
    "0.self_attn.k_proj": (8, None),
    "0.self_attn.v_proj": (None, None),
    "0.self_attn.o_proj": (None, Pattern(2, 4)),
    "0.mlp.gate_proj": (8, Pattern(2, 4)),
    "0.mlp.up_proj": (None, Pattern(3, 8)),
    "0.mlp.down_proj": (4, None),
    "1.self_attn.q_proj": (None, Pattern(2, 4)),
    "1.self_attn.k_proj": (4, None),
    "1.self_attn.v_proj": (8, Pattern(1, 4)),
    "1.self_attn.o_proj": (8, None),
    "1.mlp.gate_proj": (4, None),
    "1.mlp.up_proj": (8, None),
    "1.mlp.down_proj": (None, None),
}


def write_mixed(source, file):
    """Write a container in the forms of MIXED, and put the weights that it stands for in `source`."""
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    with write_container(file, {}) as writer:
        for seed, (name, tensor) in enumerate(tensors.items()):
            bits, pattern = MIXED.get(name.removeprefix("model.layers.").removesuffix(".weight"), (None, None))
            if bits:
                size = 2.0 ** -(bits + 2)  # brings the weights near the source's; a power of two is exact in bf16
                encoded, tensors[name] = twins.integers(*tensor.shape, bits, pattern, seed)
                factors = to_torch(encoded.blobs["factors"], "bf16")
                factors *= size
                tensors[name] *= size
            else:
                if pattern:
                    tensors[name] = twins.select(tensor, *pattern)
                encoded = encode(Entry(tuple(tensor.shape), "fp32", pattern), to_numpy(tensors[name]))
            writer.add(name, encoded)
        for name in ("config.json", "tokenizer.json"):
            writer.add_file(name, (source / name).read_bytes())
    save_file(tensors, source / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("head_dim", [8, 32])  # with 32, each task of attention rounds its own output
@torch.no_grad()
def test_the_matrices_of_a_block_may_differ_in_bits_pattern_and_factors(head_dim, tmp_path):
    source = tiny.make_model(tmp_path / "source", dtype=torch.float32, head_dim=head_dim)
    write_mixed(source, tmp_path / "model.tbm")
    tokens = np.random.default_rng(0).integers(256, size=90).tolist()
    expected = tiny.reference(source)(torch.tensor([tokens])).logits[0, 69:].numpy()
    for threads in (1, 3):
        engine = tensorbit.load(tmp_path / "model.tbm", threads=threads)._runner.engine
        assert isinstance(engine, CompiledEngine)
        logits = replay(engine, tokens[:70], tokens[70:])
        assert np.abs(logits - expected).max() < 0.02 * np.ptp(expected)  # inputs are rounded to 8 bits


@torch.no_grad()
def test_a_dense_and_a_pruned_layer_may_share_their_inputs_and_factors(llama, cli, tmp_path):
    file = tiny.compress(llama, tmp_path / "results", method="magnitude", bits=8, ignore=["*.k_proj", "*.up_proj"])
    cli("export", file, "--output", tmp_path / "hf")
    tokens = np.random.default_rng(0).integers(256, size=30).tolist()
    expected = tiny.reference(tmp_path / "hf")(torch.tensor([tokens])).logits[0, 19:].numpy()
    logits = replay(tensorbit.load(file)._runner.engine, tokens[:20], tokens[20:])
    assert np.abs(logits - expected).max() < 0.02 * np.ptp(expected)  # inputs are rounded to 8 bits


def test_greedy_text_and_chat_match_transformers(finished, cli, tmp_path):
    cli("export", finished.model, "--output", tmp_path)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tmp_path), tiny.reference(tmp_path)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    for ids, flags in ((tokenizer.encode("Hi"), []), (chat, ["--chat"])):
        tokens = model.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
        printed = cli(
            "tb-run", "--model", finished.model, "--prompt", "Hi", "--max-tokens", 20, "--temperature", 0, *flags
        )
        assert printed.out == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
        assert f"prompt: {len(ids)} tokens" in printed.err and "tokens/s" in printed.err


def test_seed_end_token_and_context_limit(finished, cli):
    model = tensorbit.load(finished.model)
    texts = [model.generate("a", 30, seed=seed, ignore_eos=True) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    for seed in range(99):
        model.generate("a", 200, seed=seed)
        if model.statistics.stopped == "end":
            break
    assert model.statistics.stopped == "end" and model.statistics.tokens < 200
    printed = cli(
        "tb-run", "--model", finished.model, "--prompt", "a", "--seed", seed, "--max-tokens", 999, "--ignore-eos"
    )
    assert "context limit of 256 tokens" in printed.err
    assert "context holds 256" in cli("tb-run", "--model", finished.model, "--prompt", "a" * 256, status=1).err
    assert "top-p" in cli("tb-run", "--model", finished.model, "--top-p", 0, status=1).err


@pytest.mark.parametrize("options", [(0.7, 0, 1.0), (1.0, 3, 1.0), (1.3, 0, 0.8), (1.0, 4, 0.7)], ids=str)
def test_sampling_follows_transformers_distribution(options):
    logits = np.full(600, -20, np.float32)
    logits[[0, 255, 256, 300, 511, 599]] = [1.0, 2.0, 0.5, 0.0, 1.5, -0.5]
    scores = torch.tensor(logits)[None] / options[0]
    for warper in (transformers.TopKLogitsWarper(options[1] or 600), transformers.TopPLogitsWarper(options[2])):
        scores = warper(None, scores)
    random = np.random.default_rng(0)
    counts = np.bincount([Sampling(*options).choose(logits, random) for _ in range(4000)], minlength=600)
    np.testing.assert_allclose(counts / 4000, scores.softmax(-1)[0], atol=0.025)  # 3 sigma of 4000 draws


def test_the_compiled_path_imports_no_torch(finished):
    script = "import sys, tensorbit.cli.tb_run as c; c.main(sys.argv[1:]); print(*sys.modules)"
    done = tiny.call([sys.executable, "-c", script, "--model", finished.model, "--chat", "--top-k", 1], tiny.ROOT)
    heavy = {"torch", "transformers", "pydantic", "snakemake"}
    assert "tokens/s" in done.stderr and not heavy & set(done.stdout.split())


@pytest.mark.parametrize("fault, message", [(np.nan, "not finite"), (1.01, "differ from transformers")])
def test_the_smoke_test_fails_a_wrong_runtime(llama, tmp_path, monkeypatch, fault, message):
    step = CompiledEngine.step
    monkeypatch.setattr(CompiledEngine, "step", lambda self, feeds: [x * fault for x in step(self, feeds)])
    with pytest.raises(tensorbit.TensorbitError, match=message):
        tiny.run_jobs(llama, tmp_path, "smoke", method="magnitude")
