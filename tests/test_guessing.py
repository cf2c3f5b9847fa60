"""Speculative decoding changes the speed and nothing else."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from prometheus_client.parser import text_string_to_metric_families
from served import serving

import tensorbit
from tensorbit import TensorbitError
from tensorbit.runtime.generation import Client, Generation
from tensorbit.runtime.guessing import guesser
from tensorbit.runtime.guessing.estimates import StepTimes
from tensorbit.runtime.guessing.lookup import Lookup
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.scheduler import Scheduler, complete_all

PROMPT = "one two three, one two three, one two"
SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 6, "maxItems": 9}


def costing(monkeypatch, of_model, of_draft=lambda tokens: 0.0):
    """Steps take the seconds that a test says, and not what a busy machine gives them."""
    real = guesser.Guesser.__init__

    class Fixed(StepTimes):
        def __init__(self, seconds):
            super().__init__()
            self.seconds = seconds
            for tokens in range(1, 65):
                self.add(tokens, seconds(tokens))

        def knows(self, tokens):
            return True

    def start(self, engine):
        real(self, engine)
        self._times, self._draft_times = Fixed(of_model), Fixed(of_draft)
        self._step_seconds = np.inf
        self.record = lambda *_: None

    monkeypatch.setattr(guesser.Guesser, "__init__", start)


@pytest.fixture
def free_guesses(monkeypatch):
    costing(monkeypatch, lambda tokens: 1.0)


@pytest.fixture(scope="module")
def pair(llama, tmp_path_factory):
    """A model, and a draft that mostly agrees with it."""
    results = tmp_path_factory.mktemp("pair")
    return [
        tiny.compress(llama, results / str(bits), method="magnitude", sparsity="none", bits=bits) for bits in (8, 4)
    ]


@pytest.mark.parametrize("with_draft", [False, True], ids=["lookup", "draft"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.2, "seed": 1, "top_k": 5},
        {"temperature": 0, "repetition_penalty": 1.05},
        {"temperature": 0, "schema": SCHEMA},
    ],
    ids=str,
)
def test_an_answer_is_that_of_plain_decoding(pair, free_guesses, with_draft, options):
    plain = tensorbit.load(pair[0], draft="none")
    model = tensorbit.load(pair[0], draft=pair[1] if with_draft else None)
    wanted = plain.generate(PROMPT, 120, ignore_eos=True, **options)
    assert model.generate(PROMPT, 120, ignore_eos=True, **options) == wanted
    assert plain.statistics.kept_share is None and model.statistics.guesses
    assert model.statistics.steps + model.statistics.kept_guesses == plain.statistics.steps
    if with_draft:
        assert 0 < model.statistics.kept_share < 1


def test_stops_limits_logprobs_and_the_prefix_cache_hold(pair, free_guesses):
    plain, guessing = (tensorbit.load(pair[0], draft=draft)._runner for draft in ("none", pair[1]))
    prompt = plain.encode(PROMPT)

    def outcome(runner, max_tokens, stop):
        text = runner.detokenizer(prompt, chat=False, stop=stop)
        done = runner.complete(Generation(prompt, max_tokens, runner.engine.context, text=text, top=2))
        held = list(runner._scheduler.prefix_cache.entries[-1].cache.tokens)
        return done.pieces, done.statistics.stopped, done.statistics.cached_tokens, held

    whole = "".join(piece.text for piece in outcome(plain, 60, None)[0])
    outcome(guessing, 60, None)
    assert guessing.statistics.kept_guesses > 10
    cases = [(count, None) for count in range(1, 14)] + [(60, whole[start : start + 2]) for start in range(9)]
    for max_tokens, stop in cases:
        assert outcome(guessing, max_tokens, stop) == outcome(plain, max_tokens, stop)


@torch.no_grad()
def test_sampled_tokens_follow_the_model_s_distribution(llama, pair, free_guesses):
    """Of the token after a guess, against transformers' sum over all the tokens that could come before it."""
    runner = tensorbit.load(llama, draft=pair[1])._runner
    sampling = Sampling(temperature=0.15)
    draws = [Generation([256, 7], 4, 256, sampling, seed) for seed in range(1500)]
    complete_all(Scheduler(runner.engine, parallel=1, guesser=runner.guesser), draws)
    assert sum(one.statistics.kept_guesses for one in draws) > 300
    first = Counter(one.tokens[2] for one in draws).most_common(1)[0][0]
    counts = torch.tensor([one.tokens[4] for one in draws if one.tokens[2] == first]).bincount(minlength=258)
    sequences = torch.tensor([[256, 7, first, second] for second in range(258)])
    chances = (tiny.reference(llama)(sequences).logits / sampling.temperature).softmax(-1)
    expected = counts.sum() * chances[0, 2] @ chances[:, 3]
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_guesses_stop_at_the_end_of_a_short_context(tmp_path, free_guesses):
    source = tiny.make_model(tmp_path, **tiny.long_phi(50))
    wanted = tensorbit.load(source, draft="none").generate(PROMPT, 40, temperature=0, ignore_eos=True)
    model = tensorbit.load(source, draft=source)
    assert model.generate(PROMPT, 40, temperature=0, ignore_eos=True) == wanted
    assert model.statistics.kept_guesses > 15


@pytest.mark.parametrize(
    "of_model, of_draft, clients, guesses",
    [
        (lambda tokens: max(1, tokens / 8), lambda tokens: 0.1, 1, True),
        (lambda tokens: max(1, tokens / 8), lambda tokens: 0.1, 16, False),
        (lambda tokens: tokens, lambda tokens: 0.1, 1, False),
    ],
    ids=["one client", "many clients", "no spare arithmetic"],
)
def test_guessing_backs_off_where_it_cannot_gain(pair, monkeypatch, of_model, of_draft, clients, guesses):
    costing(monkeypatch, of_model, of_draft)
    runner = tensorbit.load(pair[0], draft=pair[1])._runner
    generations = [Generation([256, index], 40, 256) for index in range(clients)]
    scheduler = Scheduler(runner.engine, guesser=runner.guesser)
    scheduler.submit(generations)
    for _ in range(clients + 10):  # they all run from when the last has started
        scheduler.step()
    assert bool(generations[-1].statistics.guesses) == guesses


def test_a_step_with_a_little_room_does_not_make_every_client_draft(pair, monkeypatch):
    """Tokens are multiplied eight at a time, so 13 clients leave room for three guesses, and not for three each."""
    costing(monkeypatch, lambda tokens: math.ceil(tokens / 8), lambda tokens: 0.05)
    runner = tensorbit.load(pair[0], draft=pair[1])._runner
    scheduler = Scheduler(runner.engine, guesser=runner.guesser)
    scheduler.submit([Generation([256, index], 200, 256) for index in range(13)])
    monkeypatch.setattr(runner.guesser.draft, "step", lambda feeds: pytest.fail("the draft was asked"))
    for _ in range(20):
        scheduler.step()
    assert len(scheduler.running) == 13


def test_a_draft_s_cache_is_lent_only_to_its_own_client(pair, free_guesses, monkeypatch):
    runner = tensorbit.load(pair[0], draft=pair[1])._runner
    copied = []
    allocate = runner.guesser.draft.cache
    monkeypatch.setattr(runner.guesser.draft, "cache", lambda *given: copied.append(given[2]) or allocate(*given))
    for key in ("a", "a", "b"):
        runner.complete(Generation(range(20), 4, 256, client=Client(key)))
    assert copied == [0, 20, 0]


def test_a_lookup_continues_the_longest_and_latest_match():
    def guessed(tokens):
        return [guess.token for guess in Lookup(tokens[:2]).guesses(tokens, 3)]

    assert guessed([1, 2, 3, 4]) == []
    assert guessed([1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2]) == [3, 4, 5]
    assert guessed([1, 2, 3, 1, 4, 5, 6, 1]) == [4, 5, 6]
    assert guessed([7, 1, 2, 1]) == [2, 1, 2]
    assert [guess.token for guess in Lookup([*range(30), 3, 4]).guesses([*range(30), 3, 4], 2)] == [5, 6]


def test_a_draft_with_another_tokenizer_is_refused_by_name(llama, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(TensorbitError, match=r"The draft .*other has another tokenizer"):
        tensorbit.load(llama, draft=other)


def test_a_cache_that_cannot_go_back_decodes_plainly(llama, tmp_path, cli):
    source = tiny.make_model(tmp_path, "gpt2")
    flags = "--model", source, "--prompt", PROMPT, "--temperature=0"
    done = cli("tb-run", *flags, "--draft", llama)
    assert done.out == cli("tb-run", *flags).out and "The draft is not used" in done.err and "guesses" not in done.err
    with pytest.raises(TensorbitError, match="cannot be a draft"):
        tensorbit.load(llama, draft=source)


def test_tb_run_says_how_many_guesses_were_kept(pair, free_guesses, cli):
    assert "guesses kept" in cli("tb-run", "--model", pair[0], "--draft", pair[1], "--ignore-eos", "--seed=1").err


@pytest.mark.slow
def test_the_server_takes_a_draft_and_counts_the_guesses(pair, tmp_path):
    wanted = tensorbit.load(pair[0], draft="none").generate(PROMPT, 200, temperature=0, ignore_eos=True)
    with serving(pair[0], tmp_path, "--draft", str(pair[1])) as client:
        options = {"max_tokens": 200, "temperature": 0, "extra_body": {"ignore_eos": True}}
        assert client.completions.create(model="m", prompt=PROMPT, **options).choices[0].text == wanted
        families = text_string_to_metric_families(client.raw.get("/metrics").text)
        counts = {sample.name: sample.value for family in families for sample in family.samples}
    assert 0 < counts["tensorbit_kept_guesses_total"] <= counts["tensorbit_guesses_total"]
