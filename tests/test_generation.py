"""Requests that share a model, their options, and conversations."""

import io
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
import transformers

import tensorbit
from tensorbit import TensorbitError
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.engine import SequenceInput, replay

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "ignore_eos": True}
FP32_ERROR = 1e-4  # of sums that are taken in another order


@pytest.fixture(scope="module", params=["llama", "gpt2", "gemma2"])
def source(request, tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("source"), request.param, chat=True)


def test_threads_and_streams_each_get_their_own_text(source):
    model, prompts = tensorbit.load(source), [f"A shared start, {'x' * i}{i}" for i in range(6)]
    wanted = [tensorbit.load(source).generate(prompt, 20, **GREEDY) for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, 20, **GREEDY), prompts * 2)) == wanted * 2
    streams = [model.stream(prompt, 20, **GREEDY) for prompt in prompts]
    starts = [next(stream, "") for stream in streams]
    assert [start + "".join(stream) for start, stream in zip(starts, streams, strict=True)] == wanted


@pytest.mark.parametrize("settings", [{}, {"bits": 4}, {"bits": 8, "sparsity": "none"}, {"sparsity": "3:8"}], ids=str)
def test_logits_do_not_depend_on_the_batch_or_on_a_copied_prefix(settings, tmp_path):
    source = tiny.make_model(tmp_path / "source", "mistral", sliding_window=40)
    engine = tensorbit.load(tiny.compress(source, tmp_path / "r", method="magnitude", **settings))._runner.engine
    random = np.random.default_rng(0)
    rows = random.integers(256, size=(5, 90)).tolist()
    rows[1][:37] = rows[0][:37]
    alone = [replay(engine, row[:1], row[1:]) for row in rows]
    caches = [engine.cache(90 + 30 * index) for index in range(5)]
    engine.step([SequenceInput(caches[0], rows[0][:50])])
    caches[1] = engine.cache(90, caches[0], 37)
    while left := [index for index in random.permutation(5) if len(caches[index].tokens) < 90]:
        parts = {index: rows[index][len(caches[index].tokens) :][: random.choice([1, 1, 3, 12])] for index in left}
        found = engine.step([SequenceInput(caches[index], part, len(part)) for index, part in parts.items()])
        for index, logits in zip(parts, found, strict=True):
            np.testing.assert_array_equal(logits, alone[index][: len(caches[index].tokens)][-len(logits) :])


@torch.no_grad()
def test_messages_penalty_and_scores_match_transformers(source):
    model = tensorbit.load(source)
    reference = tiny.reference(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    tokens = reference.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False, repetition_penalty=1.5)
    wanted = tokenizer.decode(tokens[0, len(ids) :], skip_special_tokens=True)
    assert model.generate(CHAT, 20, temperature=0, repetition_penalty=1.5) == wanted

    whole = torch.tensor([tokenizer.encode(text := "The cat sat on a mat. " * 4)])
    scores = reference(whole).logits[0, :-1].log_softmax(-1).gather(1, whole[0, 1:, None])[:, 0]
    np.testing.assert_allclose(model.score(text), scores, atol=FP32_ERROR)
    np.testing.assert_allclose(model.score(text[:70], text[70:]), scores[69:], atol=FP32_ERROR)
    assert model.score("a") == model.score("a", "") == []


def test_a_stop_string_ends_the_text_before_it(llama):
    model = tensorbit.load(llama)
    whole = model.generate("a", 60, seed=3, ignore_eos=True)
    for start in range(0, len(whole) - 3, 5):
        stop = whole[start : start + 3]
        assert model.generate("a", 60, seed=3, ignore_eos=True, stop=["never", stop]) == whole.partition(stop)[0]
        assert model.statistics.stopped == "stop"
    assert model.generate("a", 60, seed=3, ignore_eos=True, stop=whole[-2:] + "never") == whole


def test_a_conversation_reuses_its_cache_and_forgets_when_full(llama, cli, monkeypatch):
    model, messages, wanted = tensorbit.load(llama), CHAT[:1], ""
    for line in ("Hi", "More"):
        messages = [*messages, {"role": "user", "content": line}]
        messages.append({"role": "assistant", "content": model.generate(messages, 8, temperature=0)})
        wanted += f"{messages[-1]['content']}\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hi\n\nMore\n{'x' * 300}\n{'y' * 150}\n"))
    printed = cli(
        "tb-run", "--model", llama, "--interactive", "--system=Be brief.", "--temperature=0", "--max-tokens=8"
    )
    assert printed.out.startswith(wanted) and printed.err.count("cached)") == 2
    assert "Shorten it" in printed.err and "forgotten" in printed.err


def test_a_model_outlives_its_file(source, tmp_path, monkeypatch):
    wanted = tensorbit.load(source).generate(CHAT, 8, **GREEDY)
    shutil.copytree(source, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    model = tensorbit.load("copy")
    shutil.rmtree("copy")
    assert model.generate(CHAT, 8, **GREEDY) == wanted


def edited(source, folder, file="config.json", **changes):
    path = shutil.copytree(source, folder, dirs_exist_ok=True) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_bad_arguments_and_configs_get_one_true_message(llama, tmp_path):
    model = tensorbit.load(llama)
    for options, message in [
        ({"prompt": ["a", "b"]}, "one prompt at a time"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"top_k": None}, "top-k is None"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 1.5}, "max-tokens"),
        ({"stop": [""]}, "stop"),
        ({"repetition_penalty": 0}, "repetition"),
    ]:
        with pytest.raises(TensorbitError, match=message):
            model.generate(**{"prompt": "a", **options})
    for changes, message in [
        ({"num_hidden_layers": 3}, "only 3 blocks"),
        ({"num_hidden_layers": 3, "hidden_act": "gelu"}, "only 3 blocks"),
        ({"rope_scaling": "linear"}, "rope settings"),
        ({"max_position_embeddings": 1 << 40}, "KV cache.*max-tokens"),
    ]:
        with pytest.raises(TensorbitError, match=message):
            tensorbit.load(edited(llama, tmp_path, **changes)).generate("a", 1 << 39)


def test_tokens_that_only_the_settings_list(llama, tmp_path):
    listed = {"258": {"content": "<|im_end|>", "special": True, "normalized": False}}
    folder = edited(llama, tmp_path, "tokenizer_config.json", added_tokens_decoder=listed)
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("a<|im_end|>")
    assert Vocabulary(Checkpoint(folder)).encode("a<|im_end|>") == expected and len(expected) == 2


@torch.no_grad()
def test_longrope_past_its_original_context(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    source = tiny.make_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    tokens = list(range(40, 62))
    reference = tiny.reference(source)
    wanted = [reference(torch.tensor([tokens[:end]])).logits[0, -1] for end in range(12, 23)]
    np.testing.assert_allclose(
        replay(tensorbit.load(source)._runner.engine, tokens[:12], tokens[12:]), wanted, atol=FP32_ERROR
    )


@pytest.mark.slow
def test_a_damaged_or_unwritable_kernel_cache_compiles_again(tmp_path):
    (tmp_path / "one.py").write_text("from tensorbit.cpu.jit import kernel\nprint(kernel()(lambda x: x + 1)(1))")
    assert tiny.call([sys.executable, "one.py"], tmp_path, NUMBA_CACHE_DIR="kept").stdout == "2\n"
    for suffix in ("nbc", "nbi"):
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(file.read_bytes()[:40])
        assert tiny.call([sys.executable, "one.py"], tmp_path, NUMBA_CACHE_DIR="kept").stdout == "2\n"
        assert file.stat().st_size > 40
    assert tiny.call([sys.executable, "one.py"], tmp_path, NUMBA_CACHE_DIR="one.py").stdout == "2\n"


@pytest.mark.parametrize("family, settings", [("gemma2", {"head_dim": 32, "sliding_window": 99}), ("gpt2", {})])
def test_the_cache_s_estimate_is_its_real_size(family, settings, tmp_path):
    engine = tensorbit.load(tiny.make_model(tmp_path, family, **settings))._runner.engine
    cache = engine.cache(10)
    engine.step([SequenceInput(cache, list(range(10)))])
    assert engine.cache_size(10) == sum(x.keys.nbytes + x.values.nbytes for x in cache.decoder.cache.layers)
