"""`tensorbit serve`: the real `openai` client against a real process."""

import json
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import numpy as np
import openai
import pytest
import tiny

import tensorbit

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions
KEY, SECRET = "a-test-key", "a private prompt"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": SECRET}]
LONG = {"prompt": "a", "max_tokens": 60000, "stream": True, "extra_body": {"ignore_eos": True}}


@contextmanager
def serving(model, folder, *flags, **environment):
    command = tiny.BIN / "tensorbit", "serve", "--model", model, "--port=0", "--name=m", "--threads=1", *flags
    with tiny.started(command, folder, TENSORBIT_API_KEY=KEY, **environment) as process:
        url = tiny.wait_for(process, lambda: re.search(r"http://127\.0\.0\.1:\d+", process.log.read_text()))[0]
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        client.process, client.raw = process, httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"})
        yield client
        assert process.log.read_text().count("\n") == 1  # no prompt, key or traceback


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
    asked = {"model": "m", "messages": CHAT, "max_completion_tokens": 30, "seed": 4}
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
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "tool"),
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
    values += [[[1], [2]], CHAT, [{"role": "user"}], [{"role": "user", "content": [{}]}], float("nan")]
    for _ in range(request.config.getoption("--fuzz")):
        route, body = draw.choice([("chat/completions", {"messages": CHAT}), ("completions", {"prompt": "a"})])
        changes = {key: draw.choice(values) for key in draw.sample(keys.split(), draw.randint(1, 2))}
        data = json.dumps({"max_tokens": 3, **body, **changes})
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
