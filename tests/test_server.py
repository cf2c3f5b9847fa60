"""`tensorbit serve`: the real `openai` client against a real process."""

import json
import random
import shutil
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import tiny
import torch
from prometheus_client.parser import text_string_to_metric_families
from served import KEY, serving, serving_here
from transformers import MinPLogitsWarper

import tensorbit
from tensorbit.runtime.detokenizer import Detokenizer
from tensorbit.runtime.engine import replay
from tensorbit.runtime.generation import Client, Generation
from tensorbit.runtime.scheduler import Scheduler, complete_all

SECRET = "a private prompt"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": SECRET}]
LONG = {"prompt": "a", "max_tokens": 60000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def client(finished, tmp_path_factory):
    with serving(finished.model, tmp_path_factory.mktemp("server"), "--parallel=4", "--max-body-bytes=9999") as found:
        yield found


@pytest.fixture(scope="module")
def model(finished):
    return tensorbit.load(finished.model)


@pytest.mark.slow
def test_a_model_on_the_hub_is_served(hub, finished, model, tmp_path):
    (hub.folder / "model.tbm").write_bytes(finished.model.read_bytes())
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1"}
    with serving("hf://org/tiny", tmp_path, HF_HUB_DISABLE_PROGRESS_BARS="1", **environment) as client:
        reply = client.completions.create(model="m", prompt="a", max_tokens=9, temperature=0)
    assert reply.choices[0].text == model.generate("a", 9, temperature=0)


def test_chat(client, model):
    assert [x.id for x in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    wanted, counted = model.generate(CHAT, 30, seed=4, temperature=1), model.statistics
    asked = {"model": "m", "messages": CHAT, "max_completion_tokens": 30, "seed": 4, "prompt_cache_key": "k"}
    reply = client.chat.completions.create(**asked)
    assert (reply.choices[0].message.content, reply.choices[0].message.role) == (wanted, "assistant")
    assert reply.choices[0].finish_reason == {"end": "stop", "length": "length"}[counted.stopped]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (counted.prompt_tokens, counted.tokens)

    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, CHAT[1]]
    options = {"messages": parts, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**asked | options)
    assert "".join(x.choices[0].delta.content for x in chunks) == wanted and chunks[0].choices[0].delta.role
    assert [x.choices[0].finish_reason for x in chunks[-2:]] == [None, reply.choices[0].finish_reason]
    assert last.choices == [] and last.usage.prompt_tokens_details.cached_tokens == counted.prompt_tokens - 1

    stopped = client.chat.completions.create(**asked, stop=wanted[5:8], n=2).choices
    assert (stopped[0].message.content, stopped[0].finish_reason) == (wanted.partition(wanted[5:8])[0], "stop")
    assert stopped[1].message.content != wanted


def test_logprobs_and_biases(client, model):
    letters = {str(model._runner.vocabulary.encode(x)[0]): 100 for x in "xyz"}
    asked = {"model": "m", "max_tokens": 6, "temperature": 0, "logit_bias": letters, "presence_penalty": 2}
    (choice,) = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=3, **asked).choices
    text, logprobs = choice.message.content, choice.logprobs.content
    assert set(text) == set("xyz") and bytes(byte for x in logprobs for byte in x.bytes).decode() == text
    np.testing.assert_allclose([x.logprob for x in logprobs], model.score(CHAT, text), atol=1e-5)  # fp32's rounding
    assert all(len(x.top_logprobs) == 3 and x.top_logprobs[0].logprob >= x.logprob for x in logprobs)

    for choice in client.completions.create(prompt=["ab c", "d"], echo=True, logprobs=1, **asked).choices:
        found = choice.logprobs
        assert found.tokens == list(choice.text) and found.text_offset == list(range(len(choice.text)))
        assert found.token_logprobs == [None, *map(pytest.approx, model.score(choice.text))]


def test_no_reply_tells_of_another_client_s_prompt(client):
    def cached_tokens(prompt, key=""):
        reply = client.completions.create(model="m", prompt=prompt, max_tokens=1, extra_body={"prompt_cache_key": key})
        return reply.usage.prompt_tokens_details.cached_tokens

    for number, digits in enumerate(("9999", "4999", "4799", "4711", "4711.")):
        for key in ("", "secret"):
            cached_tokens("The code is 4711", key)
        assert cached_tokens(f"The code is {digits}") == cached_tokens(f"The code is {digits}", f"key {number}") == 0
    assert cached_tokens("The code is 4799", "secret") == len("The code is 47")


def test_a_stranger_is_lent_only_what_it_has_sent_whole(model):
    """So the time of a reply tells no more than its counts do."""
    engine = model._runner.engine
    scheduler = Scheduler(engine, kept_caches=4)
    first = Generation([1, 2, 3, 4], 4, engine.context, client=Client(request="first"))
    complete_all(scheduler, [first])

    def lent(prompt, key=""):
        later = Generation([*prompt, 257], 4, engine.context, client=Client(key, "later"))
        scheduler.prefix_cache.allocate(later)
        return len(later.cache.tokens)

    assert [lent(first.tokens[:count]) for count in range(1, 9)] == [0, 0, 0, 4, 4, 4, 7, 7]
    assert lent(first.tokens, key="apart") == 0


def test_an_answer_does_not_depend_on_the_others(client, model):
    prompts = [f"{'A shared start. ' * (i % 6)}{i}" for i in range(24)]

    def ask(prompt):
        chunks = client.completions.create(model="m", prompt=prompt, temperature=0, max_tokens=40, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, prompts)) == [model.generate(prompt, 40, temperature=0) for prompt in prompts]
    together = client.completions.create(model="m", prompt=[f"{'new ' * 40}{i}" for i in range(3)], max_tokens=1)
    assert together.usage.prompt_tokens_details.cached_tokens == 2 * 160


@pytest.mark.parametrize(
    "change, status, word",
    [
        ({"tools": [{"type": "web_search"}]}, 400, "web_search"),
        ({"tool_choice": "required"}, 400, "no `tools`"),
        ({"response_format": {"type": "json_schema"}}, 400, "needs a `json_schema`"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, 400, "may not set messages"),
        ({"extra_body": {"audio": {}}}, 400, "audio"),
        ({"stop": ["a"] * 65}, 400, "at most 64"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 10000}]}, 413, "9999"),
        ({"temperature": 3}, 400, "temperature"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"model": "other"}, 404, "model_not_found"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "invalid_api_key"),
    ],
)
def test_refusals(client, change, status, word):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**{"model": "m", "messages": CHAT, **change})
    assert word in str(caught.value.body)
    assert caught.value.status_code == status and caught.value.body.keys() == {"message", "type", "param", "code"}


def test_labels_that_change_no_answer_are_accepted(client, model):
    labels = {"metadata": {"a": "b"}, "service_tier": "auto", "store": True, "parallel_tool_calls": True}
    options = {"tool_choice": "auto", "stream_options": {"include_obfuscation": False}, "stop": list("\1\2\3\4\5\6")}
    reply = client.chat.completions.create(model="m", messages=CHAT, max_tokens=2, temperature=0, **labels, **options)
    assert reply.choices[0].message.content == model.generate(CHAT, 2, temperature=0, stop=options["stop"])


def test_min_p_keeps_the_tokens_that_transformers_keeps(client, model):
    (logits,) = replay(model._runner.engine, [256, 7], [])
    kept = MinPLogitsWarper(0.5)(None, torch.from_numpy(logits)[None])[0].isfinite().nonzero()[:, 0].tolist()
    asked = {"prompt": [256, 7], "max_tokens": 1, "n": 60, "seed": 0, "logprobs": 0}
    choices = client.completions.create(model="m", **asked, extra_body={"min_p": 0.5}).choices
    drawn = {choice.logprobs.token_logprobs[0] for choice in choices}
    least = torch.from_numpy(logits).log_softmax(0)[kept].min()
    assert 1 < len(drawn) <= len(kept) < 30 and min(drawn) > least - 1e-4


def test_metrics(client):
    def scrape():
        families = text_string_to_metric_families(client.raw.get("/metrics").text)
        return Counter({(x.name, *x.labels.values()): x.value for family in families for x in family.samples})

    before = scrape()
    client.completions.create(model="m", prompt="abc", max_tokens=5, n=2, extra_body={"ignore_eos": True})
    client.raw.get("/made/up")
    after = scrape()
    grown = after - before
    assert grown["tensorbit_requests_total", "/v1/completions", "200"] == 1
    assert grown["tensorbit_requests_total", "unknown", "404"] == 1
    assert (grown["tensorbit_prompt_tokens_total",], grown["tensorbit_generated_tokens_total",]) == (6, 10)
    assert grown["tensorbit_time_to_first_token_seconds_count",] == 2 and ("tensorbit_queue_waiting",) in after
    assert client.raw.get("/metrics", headers={"Authorization": ""}).status_code == 401


def test_a_fault_of_one_request_reaches_no_other(llama, monkeypatch):
    def add(detokenizer, token, real=Detokenizer.add):
        if detokenizer._stops:
            raise ValueError(SECRET)
        return real(detokenizer, token)

    monkeypatch.setattr(Detokenizer, "add", add)
    with serving_here(llama) as client:
        innocent = client.completions.create(model="m", **LONG | {"max_tokens": 250})
        next(innocent)
        failed = client.raw.post("/v1/completions", json={"prompt": "a", "stop": "x", "ignore_eos": True})
        assert failed.status_code == 500 and SECRET not in failed.text
        assert list(innocent)[-1].choices[0].finish_reason == "length"


def test_a_huge_prompt_is_never_tokenized_whole(llama, monkeypatch):
    with serving_here(llama) as client:
        lengths = []
        encode = client.runner.vocabulary.encode
        spy = lambda text, special=True: lengths.append(len(text)) or encode(text, special)  # noqa: E731
        monkeypatch.setattr(client.runner.vocabulary, "encode", spy)
        with pytest.raises(openai.BadRequestError, match="more tokens than the 256"):
            client.completions.create(model="m", prompt="word " * 180_000)
        assert sum(lengths) < 20_000


def test_fuzzed_requests_get_an_answer_or_a_refusal(client, request):
    draw = random.Random(0)
    keys = "n temperature top_p seed stop logprobs top_logprobs logit_bias echo stream top_k max_tokens prompt messages"
    values = [
        None,
        True,
        0,
        1,
        -1,
        2,
        0.5,
        1e-300,
        1 << 70,
        "",
        "é",
        "\ud800",
        [],
        [[]],
        [""],
        [3],
        [999],
        {},
        {"5": 9},
    ]
    keys += " response_format tool_choice chat_template_kwargs"
    schemas = [{"type": value} for value in ("string", "x", 1, [])] + [{"$ref": "#"}, {"$ref": "#/a/0"}, {"$id": "["}]
    schemas += [{"pattern": "("}, {"minLength": 1 << 70}, {"const": 1e300}, {"$schema": []}, {"enum": []}, True, None]
    values += [[[1], [2]], CHAT, [{"role": "user"}], [{"role": "user", "content": [{}]}], float("nan")]
    for _ in range(request.config.getoption("--fuzz")):
        route, body = draw.choice([("chat/completions", {"messages": CHAT}), ("completions", {"prompt": "a"})])
        changes = {key: draw.choice(values) for key in draw.sample(keys.split(), draw.randint(1, 2))}
        if draw.random() < 0.3:
            changes = {"response_format": {"type": "json_schema", "json_schema": {"schema": draw.choice(schemas)}}}
        data = json.dumps({"max_tokens": 3, **body, **changes}).encode()
        if draw.random() < 0.1:
            data = data.replace(b"a", draw.choice([b"\xff", b"\xc3", b"\xed\xa0\x80", b"\0"]), 1)
        reply = client.raw.post(f"/v1/{route}", content=data[: draw.randrange(len(data) * 10)])
        assert reply.status_code in (200, 400) and ('"error"' in reply.text) == (reply.status_code == 400), data
    assert client.raw.get("/v1/nothing").json()["error"]["message"]
    assert client.raw.post("/v1/completions", content=iter([b" " * 9000] * 2)).status_code == 413


@pytest.mark.slow
def test_limits_hanging_up_and_sigterm(tmp_path):
    source = tiny.make_model(tmp_path / "source", max_position_embeddings=1 << 20)
    with serving(source, tmp_path, "--parallel=1", "--max-queue=1", "--max-cache-mb=64") as client:

        def reaches(running, waiting):
            wanted = {"status": "ok", "running": running, "waiting": waiting}
            tiny.wait_for(client.process, lambda: client.raw.get("/health").json() == wanted)

        with pytest.raises(openai.APIStatusError, match=r"413.*KV cache"):
            client.completions.create(model="m", prompt="a", max_tokens=900000)
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as plain:
            body = json.dumps({"prompt": "a", "max_tokens": 100000, "ignore_eos": True})
            head = f"POST /v1/completions HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {KEY}"
            plain.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            reaches(1, 0)
            with client.completions.create(model="m", **LONG), pytest.raises(openai.RateLimitError):
                client.completions.create(model="m", prompt="a")
            reaches(1, 0)
        reaches(0, 0)
        stream = client.completions.create(model="m", **LONG | {"max_tokens": 2000})
        next(stream)
        client.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length" and client.process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.parametrize("signals, seconds", [(1, 1), (2, 999)])
def test_a_changed_file_and_a_client_that_never_finishes(finished, tmp_path, signals, seconds):
    file = tmp_path / "model.tbm"
    shutil.copy(finished.model, file)
    with serving(file, tmp_path, f"--shutdown-seconds={seconds}", log_lines=2) as client, file.open("r+b") as served:
        Path(shutil.copy(finished.model, tmp_path / "new")).replace(file)
        assert client.raw.get("/health").status_code == 200
        stream = client.completions.create(model="m", **LONG | {"max_tokens": 250})
        served.truncate(0)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        for reply in (client.raw.get("/health"), client.raw.post("/v1/completions", json={"prompt": "a"})):
            assert reply.status_code == 503 and "rename" in reply.text

        port = client.base_url.port
        with socket.create_connection(("127.0.0.1", port)) as plain:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {KEY}"
            plain.sendall(f"{head}\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n{{".encode())
            assert b"100 Continue" in plain.recv(99)
            for _ in range(signals):
                client.process.send_signal(signal.SIGTERM)
                time.sleep(0.3)  # two signals that wait at once count as one
            assert client.process.wait(60) == 0
