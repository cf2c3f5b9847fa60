"""The verdict is of what ships: the compressed model in the runtime that serves it."""

import numpy as np
import pytest
import tiny
import torch

from tensorbit.data.probes import load_probes
from tensorbit.evaluate import shipped
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.divergence import divergence
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.container import Container
from tensorbit.models import residency
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.runtime.engine import SequenceInput, replay
from tensorbit.runtime.model import Model
from tensorbit.runtime.runner import Runner

WINDOWS = torch.randint(256, (3, 70), generator=torch.Generator().manual_seed(0))  # longer than a compiled batch


def compress(source, **settings):
    settings = {"sparsity": "none", "bits": 8, "method": "magnitude", "shards": 1} | settings
    return tiny.compress(source, source.parent / "results", **settings)


def judge(source, file):
    dense = Streamer(Network(Checkpoint(source)), WINDOWS)
    compressed = Network(Container(file))
    return divergence(dense, dense.through("test"), compressed, shipped.open_runtime(compressed, 1))


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def quantized(request, tmp_path_factory):
    """A source and its file at 8 bits, for each engine. Only the first can chat."""
    folder = tmp_path_factory.mktemp("shipping") / "source"
    source = tiny.make_model(folder, request.param, chat=request.param == "llama", eos_token_id=list(range(250, 258)))
    return source, compress(source)


@torch.no_grad()
def test_the_kl_and_its_error_are_the_runtimes(quantized, monkeypatch):
    source, file = quantized
    engine = Runner(Container(file), threads=1).engine
    served = np.stack([replay(engine, window[:1], window[1:-1]) for window in WINDOWS.tolist()])
    dense = tiny.reference(source)(WINDOWS[:, :-1]).logits.double().log_softmax(-1)
    kls = (dense.exp() * (dense - torch.from_numpy(served).double().log_softmax(-1))).sum(-1).mean(-1).numpy()

    quality = judge(source, file)
    assert quality.judged_by == "runtime"
    # In the generic engine, another order of sums may round an input the other way.
    assert quality.kl_divergence == pytest.approx(kls.mean(), rel=0.02)
    assert quality.kl_error == pytest.approx(kls.std(ddof=1) / len(kls) ** 0.5, rel=0.2)

    monkeypatch.setattr(shipped, "free_memory", lambda: 0)
    streamed = judge(source, file)
    assert streamed.judged_by == "streamed"
    assert 0 < streamed.kl_divergence < 0.9 * quality.kl_divergence  # it misses the rounding of the inputs


def test_the_answers_are_the_runtimes(quantized, monkeypatch):
    _, file = quantized
    monkeypatch.setattr(residency, "MOST_ROWS", 4)  # so that some wait for others to end
    probes = load_probes("shipped")[5::40]
    answers = ask(Network(Container(file)), probes, "test", runtime_threads=1)
    model = Model(Runner(Container(file), threads=1))
    for probe, answer in zip(probes, answers.answers, strict=True):
        prompt = probe.prompt if answers.chat else f"Question: {probe.prompt}\nAnswer:"
        served = model.generate(prompt, 20 if probe.answers else 150, temperature=0, chat=answers.chat)
        assert answer.text == served.strip()
        assert answer.ended == (model.statistics.stopped == "end")


def test_another_pattern_at_16_bits_is_streamed(tmp_path):
    source = tiny.make_model(tmp_path / "source")
    assert judge(source, compress(source, sparsity="4:8", bits=16)).judged_by == "equivalent"


def loud_block_norms(model):
    block = model.model.layers[0]
    block.input_layernorm.weight[[3, 9]] = torch.tensor([3000.0, -100.0], dtype=model.dtype)
    for layer in (block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj):
        layer.weight[:, 3] /= 3000
        layer.weight[:, 9] /= 100


def loud_final_norm(model):
    model.model.norm.weight[3] = 300
    model.lm_head.weight[:, 3] /= 300


def huge_key_bias(model):
    """In the second of three blocks, and in the channels that turn slowest, as in Qwen2.5."""
    model.model.layers[1].self_attn.k_proj.bias[[15, 31]] = torch.tensor([300.0, -280.0], dtype=model.dtype)


ONE_KEY_HEAD = {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 32, "rope_theta": 1e6}


@pytest.mark.parametrize(
    "family, edits, settings",
    [
        ("llama", [loud_block_norms, loud_final_norm], {}),
        ("gemma2", [loud_block_norms, loud_final_norm], {}),  # on the generic engine, with norms that add 1
        ("qwen2", [huge_key_bias], ONE_KEY_HEAD),
    ],
    ids=["loud-compiled", "loud-generic", "key-bias"],
)
@torch.no_grad()
def test_the_runtime_follows_the_export_despite_outliers(tmp_path, family, edits, settings):
    def edit(model):
        for one in edits:
            one(model)

    file = compress(tiny.make_model(tmp_path / "source", family, edit=edit, tie_word_embeddings=False, **settings))
    exported = Network(Container(file))
    exported.load_on_demand()
    expected = exported.model(WINDOWS[:1]).logits[0].numpy()
    engine = Runner(Container(file), threads=1).engine
    tokens = WINDOWS[0].tolist()
    actual = replay(engine, tokens[:1], tokens[1:])
    assert np.std(actual - expected) < 0.04 * np.std(expected)  # what rounding the inputs costs any such model

    donor = engine.cache(4)
    engine.step([SequenceInput(donor, tokens[:4], 0)])
    (resumed,) = engine.step([SequenceInput(engine.cache(40, donor, 4), tokens[4:40], 36)])
    assert np.std(resumed - expected[4:40]) < 0.04 * np.std(expected)
