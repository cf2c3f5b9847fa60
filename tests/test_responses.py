"""/v1/responses, through OpenAI's client, its Agents SDK and Pydantic AI."""

import asyncio

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from served import KEY, scripted_model, serving_here
from test_tools import CUES, HERMES_BODY, PARAMETERS, TEMPLATE

TOOL = {"type": "function", "name": "add", "parameters": PARAMETERS}
ASK = {"model": "m", "input": "Add.", "temperature": 0}


class Digit(pydantic.BaseModel):
    value: int = pydantic.Field(ge=0, le=9)


def add(a: int, b: int) -> int:
    """Sum."""
    return a + b


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    call = ["<ask>", "<think>", "Hmm.", "</think>", "<tool_call>", HERMES_BODY, "</tool_call>", "</s>"]
    chains = [call, ["<result>", "It is", " 5.", "</s>"]]
    template = TEMPLATE.replace("SIGN", "<tool_call>")
    with serving_here(scripted_model(tmp_path_factory.mktemp("responses"), "qwen", template, chains, CUES)) as found:
        yield found


@pytest.fixture
def as_openai(client, monkeypatch):
    """All that a user changes. The Agents SDK would also send its traces to OpenAI."""
    monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_has_the_shapes_of_openai_s_own_types(client, stream):
    def respond(items):
        asked = ASK | {"input": items, "tools": [TOOL]}
        if not stream:
            return Response.model_validate(client.raw.post("/v1/responses", json=asked).json())
        with client.responses.stream(**asked) as events:
            return events.get_final_response()

    items = [{"role": "user", "content": "Add."}]
    first = respond(items)
    thought, call = first.output
    assert (thought.content[0].text, call.name, call.arguments) == ("Hmm.", "add", '{"a": 2, "b": 3}')
    items += [item.model_dump(exclude_none=True) for item in first.output]
    second = respond([*items, {"type": "function_call_output", "call_id": call.call_id, "output": "5"}])
    assert (second.status, second.output_text, second.usage.output_tokens) == ("completed", "It is 5.", 2)


def test_every_event_is_one_of_openai_s(client):
    lines = client.raw.post("/v1/responses", json=ASK | {"tools": [TOOL], "stream": True}).text.splitlines()
    lines += client.raw.post("/v1/responses", json=ASK | {"stream": True, "max_output_tokens": 5}).text.splitlines()
    read = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    events = [read(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [f"event: {event.type}" for event in events] == [line for line in lines if line.startswith("event: ")]
    assert events[-1].response.incomplete_details.reason == "max_output_tokens"
    assert {"response.output_text.delta", "response.function_call_arguments.done"} <= {event.type for event in events}


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"previous_response_id": "resp_1"}, "keeps no state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": []}, "`input` is empty"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"background": True}, "`background` is not supported"),
    ],
)
def test_what_it_lacks_is_refused_by_name(client, change, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.responses.create(**ASK | change)


def test_the_agents_sdk(as_openai):
    import agents

    async def converse():
        agent = agents.Agent(name="adder", model="m", tools=[agents.function_tool(add)])
        streamed = agents.Runner.run_streamed(agent, "Add.")
        assert [event async for event in streamed.stream_events()]
        assert streamed.final_output == (await agents.Runner.run(agent, "Add.")).final_output == "It is 5."
        typed = agents.Agent(name="counter", model="m", output_type=Digit)
        assert isinstance((await agents.Runner.run(typed, "Add.")).final_output, Digit)

    asyncio.run(converse())


def test_pydantic_ai(as_openai):
    from pydantic_ai import Agent

    async def converse():
        agent = Agent("openai:m", tools=[add])
        async with agent.run_stream("Add.") as streamed:
            assert await streamed.get_output() == "It is 5."
        assert (await agent.run("Add.")).output == "It is 5."
        assert isinstance((await Agent("openai:m", output_type=Digit).run("Add.")).output, Digit)

    asyncio.run(converse())
