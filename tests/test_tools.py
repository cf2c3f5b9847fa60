"""Tools and thoughts, through real clients, from models whose answers are scripted."""

import json
import random

import pytest
from langchain_openai import ChatOpenAI
from served import KEY, scripted_model, serving_here

import tensorbit
from tensorbit.models.thinking import THINK
from tensorbit.runtime.tool_calls import split_calls
from tensorbit.serve import chat
from tensorbit.serve.answer_parser import AnswerParser, Place

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PARAMETERS = {"properties": {"a": DIGIT, "b": DIGIT}, "required": ["a", "b"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Sum.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = '{"a": 2, "b": 3}'
HERMES_BODY = f'\n{{"name": "add", "arguments": {ARGUMENTS}}}\n'
TAGGED_BODY = "\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n"
# For each format: what its template writes of a call, the tokenizer, its special tokens, and a call as tokens.
FORMATS = {
    "hermes": ("<tool_call>", "qwen", [], ["<tool_call>", HERMES_BODY, "</tool_call>"]),
    "llama3": ('"parameters"', "llama3", [], [f'{{"name": "add", "parameters": {ARGUMENTS}}}']),
    "tags": ("<tool_call>", "qwen", [], ["<tool_call>", TAGGED_BODY, "</tool_call>"]),
    "mistral": ("[TOOL_CALLS]", "mistral", ["[TOOL_CALLS]"], ["[TOOL_CALLS]", f"[{HERMES_BODY}]"]),
    "mistral-3.2": ("[ARGS]", "tekken", ["[TOOL_CALLS]", "[ARGS]"], ["[TOOL_CALLS]", "add", "[ARGS]", ARGUMENTS]),
}
# The model answers only once the template has been given the call as it wants it, and the right result.
TEMPLATE = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}SIGN{% endif %}{% endfor %}
{%- set call = messages[-2].tool_calls[0] if messages[-1].role == 'tool' else none -%}
{%- if call and call.function.arguments.b == 3 and call.id == messages[-1].tool_call_id and call.id | length == 9 -%}
{{ '<result>' if messages[-1].content == '5' }}{% else %}{{ '<ask>' if messages[-1].content == 'Add.' else '<noise>' }}
{%- endif %}"""
CUES = ["<ask>", "<result>", "<noise>"]
ASK = {"model": "m", "messages": [{"role": "user", "content": "Add."}], "temperature": 0}


@pytest.fixture(scope="module", params=FORMATS)
def client(request, tmp_path_factory):
    sign, family, special, call = FORMATS[request.param]
    chains = [["<ask>", *call, "</s>"], ["<result>", "It is 5.", "</s>"]]
    template = TEMPLATE.replace("SIGN", sign)
    with serving_here(
        scripted_model(tmp_path_factory.mktemp("tools"), family, template, chains, CUES + special)
    ) as found:
        yield found


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(client, stream):
    def answer(messages):
        asked = ASK | {"messages": messages, "tools": TOOLS}
        if not stream:
            return client.chat.completions.create(**asked).choices[0]
        with client.chat.completions.stream(**asked | {"tools": [strict(tool) for tool in TOOLS]}) as events:
            return events.get_final_completion().choices[0]

    first = answer(ASK["messages"])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "add") and not first.message.content
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": str(sum(json.loads(call.function.arguments).values())),
    }
    second = answer([*ASK["messages"], first.message, result])
    assert (second.finish_reason, second.message.content) == ("stop", "It is 5.") and not second.message.tool_calls


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


def test_a_required_or_named_call_keeps_its_schema(client):
    """After this prompt the model has no script, and writes noise."""
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "n": 6, "seed": 0}
    named = {"type": "function", "function": {"name": "add"}}
    seen = set()
    for options in ({"tool_choice": "required", "parallel_tool_calls": False}, {"tool_choice": named}):
        for choice in client.chat.completions.create(**asked, **options).choices:
            (call,) = choice.message.tool_calls
            arguments = json.loads(call.function.arguments)
            assert choice.finish_reason == "tool_calls" and not choice.message.content
            assert list(arguments) == {"add": ["a", "b"], "now": []}[call.function.name]
            assert set(arguments.values()) <= set(range(10))
            seen.add(call.function.name)
    assert "add" in seen
    choices = client.chat.completions.create(**asked, tool_choice="required").choices
    assert all(choice.message.tool_calls and not choice.message.content for choice in choices)
    assert not client.chat.completions.create(**ASK, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls


def test_langchain(client):
    def add(a: int, b: int) -> int:
        """Sum."""
        return a + b

    model = ChatOpenAI(model="m", base_url=str(client.base_url), api_key=KEY)
    assert "".join(chunk.content for chunk in model.stream("Add.")) == model.invoke("Add.").content != ""
    message = model.bind_tools([add]).invoke("Add.")
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call["id"], "content": str(add(**call["args"]))}
    assert model.bind_tools([add]).invoke(["Add.", message, result]).content == "It is 5."
    assert model.with_structured_output(PARAMETERS | {"title": "sum", "type": "object"}).invoke("Hi").keys() == {
        "a",
        "b",
    }


def test_a_template_with_no_place_for_tools_answers_with_one_warning(llama, capsys):
    chat._warn_of_unseen_tools.cache_clear()
    with serving_here(llama) as client:
        plain, *with_tools = (
            client.chat.completions.create(**ASK, max_tokens=9, **options).choices[0].message.content
            for options in ({}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "auto"})
        )
    assert with_tools == [plain, plain] and capsys.readouterr().err.count("no place for tools") == 1


@pytest.mark.parametrize(
    "family, tags, special, opened",
    [
        ("mistral", ["[THINK]", "[/THINK]"], True, False),
        ("qwen", ["<think>", "</think>"], False, False),
        ("llama3", ["<think>", "</think>"], False, True),  # by the template, as DeepSeek-R1's does
    ],
)
def test_thoughts_are_kept_apart(family, tags, special, opened, tmp_path):
    opening, closing = tags
    template = "{{ messages[-1].content }}{{ '<direct>' if enable_thinking is false else 'CUE' }}"
    chains = [["<reply>", opening, "Hmm.", closing, "\n\nYes.", "</s>"], ["<direct>", "Done.", "</s>"]]
    template = template.replace("CUE", opening if opened else "<reply>")
    source = scripted_model(tmp_path, family, template, chains, ["<reply>", "<direct>", *(tags if special else [])])
    assert tensorbit.load(source).generate(ASK["messages"], temperature=0).endswith(f"Hmm.{closing}\n\nYes.")
    with serving_here(source) as client:
        message = client.chat.completions.create(**ASK).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hmm.", "Yes.")
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ASK, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm."
        assert "".join(delta.content for delta in deltas) == "Yes."

        switch = {"chat_template_kwargs": {"enable_thinking": False}}
        assert client.chat.completions.create(**ASK, extra_body=switch).choices[0].message.content == "Done."
        json_schema = {"type": "json_schema", "json_schema": {"name": "digit", "schema": DIGIT}}
        message = client.chat.completions.create(**ASK, response_format=json_schema).choices[0].message
        assert message.reasoning_content == "Hmm." and json.loads(message.content) in range(10)


@pytest.mark.parametrize(
    "text, reasoning, content, names",
    [
        (f"<think>a<b</think>\nSure.\n<tool_call>{HERMES_BODY}</tool_call>", "a<b", "Sure.", ["add"]),
        (f"<tool_call>{HERMES_BODY}</tool_call>\n<tool_call>{HERMES_BODY}</tool_call>", "", "", ["add", "add"]),
        ('<tool_call>{"name": "add", "arguments": {"a": "</tool_call><tool_call>"}}</tool_call>', "", "", ["add"]),
        (f'<|python_tag|>{{"name": "add", "parameters": {{}}}}; {HERMES_BODY}', "", "", ["add", "add"]),
        ("[TOOL_CALLS]add[CALL_ID]abc123def[ARGS]{}[TOOL_CALLS]now[ARGS]{}", "", "", ["add", "now"]),
        ('{"name": "Ann", "parameters": {}}', "", None, []),
        ('See <tool_call>{"name": "add", "argu', "", None, []),
        ("<tool_call><function=add><parameter=a>1</function></tool_call>", "", None, []),
        (" <thin air> and <tool ", "", None, []),
        ("<think>cut sho</thi", "cut sho</thi", "", []),
    ],
)
def test_an_answer_is_split_alike_however_it_arrives(text, reasoning, content, names):
    """A content of None is the whole text, since nothing that is no call may be lost."""
    for seed in range(20):
        cuts = sorted(random.Random(seed).sample(range(len(text)), seed % 12))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        parser = AnswerParser(THINK, Place.START, {"add": {}, "now": {}}, several_calls=True, is_json=False)
        parts = [*(parser.add(piece, finished=False) for piece in pieces), parser.add("", finished=True)]
        assert "".join(part.reasoning for part in parts) == reasoning
        assert "".join(part.content for part in parts) == (text if content is None else content)
        assert [call.name for part in parts for call in part.calls] == names


def test_a_template_that_drops_calls_is_given_them_as_text_and_effort_switches_thinking(tmp_path):
    """As SmolLM3's."""
    template = (
        "Call in <tool_call> tags: {{ tools | tojson }}"
        "{{ '<result>' if 'arguments' in messages[1].content and enable_thinking is false else '<noise>' }}"
    )
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "5"}]
    with serving_here(scripted_model(tmp_path, "qwen", template, [["<result>", "It is 5.", "</s>"]], CUES)) as client:
        request = ASK | {"messages": ASK["messages"] + later, "tools": TOOLS, "reasoning_effort": "none"}
        assert client.chat.completions.create(**request).choices[0].message.content == "It is 5."


def test_the_schema_gives_the_types_of_tagged_arguments():
    text = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    types = {"code": {"type": "string"}, "count": DIGIT, "sure": {"type": "boolean"}, "note": text, "rest": text}
    written = {"code": "007\n", "count": "3", "sure": "True", "note": "12", "rest": "None", "other": '["é"]'}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    (call,), rest = split_calls(
        f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>", {"f": {"properties": types}}
    )
    wanted = {"code": "007\n", "count": 3, "sure": True, "note": "12", "rest": None, "other": ["é"]}
    assert (json.loads(call.arguments), rest) == (wanted, "")


def test_a_stop_string_may_hold_a_special_token(tmp_path):
    chains = [["<ask>", "One", "<result>", "Two", "<noise>", "Three", "</s>"]]
    model = tensorbit.load(scripted_model(tmp_path, "qwen", "<ask>", chains, CUES))
    stops = {
        "<result>": "One",
        "wo<noise>": "OneT",
        "<result>Tw": "One",
        "<result>x": "OneTwoThree",
        ">": "OneTwoThree",
    }
    assert {stop: model.generate("Hi", chat=True, temperature=0, stop=stop) for stop in stops} == stops


def test_only_allowed_tools_are_called(client):
    subset = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    allowed = {"type": "allowed_tools", "allowed_tools": subset}
    reply = client.chat.completions.create(**ASK, tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["now"]


def test_a_message_s_reasoning_reaches_the_template(tmp_path):
    template = "{{ '<result>' if messages[0].reasoning_content == 'Hmm.' else '<noise>' }}"
    messages = [{"role": "assistant", "content": "", "reasoning": "Hmm."}]
    with serving_here(scripted_model(tmp_path, "qwen", template, [["<result>", "Seen.", "</s>"]], CUES)) as client:
        reply = client.chat.completions.create(**ASK | {"messages": messages}, verbosity="low")
    assert reply.choices[0].message.content == "Seen."
