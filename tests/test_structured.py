"""Answers that keep a JSON schema, judged by the jsonschema package."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import tiny
from served import serving_here
from tokenizer_families import IDS, make_tokenizer

import tensorbit
from tensorbit.data.probes import load_probes
from tensorbit.evaluate.results import Answer, Answers, Quality
from tensorbit.evaluate.verdict import Assessment
from tensorbit.runtime.json_keys import KeyWatch

HELLO = [{"role": "user", "content": "Hello"}]
WORD = {"type": "string", "maxLength": 6}
PERSON = {"type": "object", "properties": {"name": WORD}, "required": ["name"], "additionalProperties": False}
LEAVES = [
    WORD,
    {"type": "boolean"},
    {"enum": ["é", 'a"b', "</s>", 7, None]},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 40},
    {"type": "number", "minimum": 0.25, "maximum": 0.5},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"$ref": "#/$defs/person"},
]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)


def random_schema(draw, depth=2):
    if not depth:
        return draw.choice(LEAVES)
    first, second = (random_schema(draw, draw.randrange(depth)) for _ in range(2))
    fields = {"properties": {"a": first, "水": second}, "required": ["a"], "additionalProperties": False}
    items = {"items": first, "minItems": 1, "maxItems": 3}
    return draw.choice([{"type": "object", **fields}, {"type": "array", **items}, {"anyOf": [first, second]}])


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


@pytest.fixture(scope="module", params=["llama2", "qwen"])
def source(request, tmp_path_factory):
    folder = tiny.make_model(tmp_path_factory.mktemp("random"), **IDS)
    make_tokenizer(request.param, tiny.TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def client(source):
    with serving_here(source) as found:
        yield found


def test_an_answer_that_ends_is_valid_and_leaves_the_others_alone(client, source):
    free = tensorbit.load(source).generate(HELLO, 9, seed=1, temperature=1)

    def ask(seed):
        asked = {"model": "m", "messages": HELLO}
        if seed % 4 == 0:
            assert client.chat.completions.create(**asked, seed=1, max_tokens=9).choices[0].message.content == free
        schema = random_schema(random.Random(seed)) | {"$defs": {"person": PERSON}}
        choices = client.chat.completions.create(**asked, **formatted(schema), seed=seed, n=2, stop='"').choices
        ended = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
        for text in ended:
            jsonschema.validate(json.loads(text), schema)
        return len(ended)

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(ask, range(40))) > 70


def test_parse_json_objects_and_completions(client):
    assert isinstance(
        client.chat.completions.parse(model="m", messages=HELLO, response_format=Pet).choices[0].message.parsed, Pet
    )
    closing = {str(client.runner.vocabulary.encode(f"0{sign}")[-1]): 8 for sign in '}"'}
    asked = {"model": "m", "messages": HELLO, "seed": 0, "logit_bias": closing, "stream": True}
    chunks = client.chat.completions.create(**asked, response_format={"type": "json_object"})
    assert isinstance(json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)), dict)
    reply = client.completions.create(model="m", prompt="a", max_tokens=99, extra_body=formatted(PERSON))
    assert json.loads(reply.choices[0].text).keys() == {"name"}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "schema, cause",
    [
        ({"type": "text"}, r"not valid at \$.type"),
        ([], "must be a JSON object"),
        ({"$ref": "other.json#/a"}, "never fetched"),
        ({"$ref": "#/$defs/a"}, "does not hold"),
        ({"type": "array", "uniqueItems": True}, "not supported.*uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"enum": list(range(20_000))}, "the limit is 65,536"),
        (nested(70), "more than 64 deep"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(client, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model="m", messages=HELLO, **formatted(schema))


def test_python_and_tb_run(source, cli, tmp_path):
    text = tensorbit.load(source).generate("a", schema=PERSON, seed=2)
    jsonschema.validate(json.loads(text), PERSON)
    (tmp_path / "schema.json").write_text(json.dumps(PERSON), "utf-16")
    command = "tb-run", "--model", source, "--prompt=a", "--seed=2", "--json-schema"
    assert cli(*command, tmp_path / "schema.json").out == cli(*command, json.dumps(PERSON)).out == f"{text}\n"
    assert "cut short" in cli(*command, json.dumps(PERSON), "--max-tokens=2", status=1).err
    assert "not valid JSON" in cli(*command, "{type}", status=1).err


def test_probes_with_a_schema_show_who_still_writes_json(tmp_path):
    quoted = json.dumps(PERSON).replace('"', '""')
    (tmp_path / "a.csv").write_text(f'prompt,schema\nWho?,"{quoted}"\nA poem.,\n')
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Who?", "schema": PERSON}) + '\n{"prompt": "A poem."}')
    assert load_probes(str(tmp_path / "a.csv")) == load_probes(str(tmp_path / "a.jsonl"))
    assert [probe.schema for probe in load_probes(str(tmp_path / "a.csv"))] == [PERSON, None]

    def answers(*texts):
        return Answers(answers=[Answer(prompt="?", answers=[], json_schema=PERSON, text=x, ended=True) for x in texts])

    good = ['{"name": "Ann"}', '```json\n{"name": "Bo"}\n```'] * 6
    bad = ['{"name": 1}', '{"name": "Ann"', 'Sure! {"name": "Ann"}'] * 2
    judged = Assessment(Quality(kl_divergence=0, top1_agreement=1), answers(*good), answers(*bad, *good[:6]), None)
    assert (judged.counts.dense.valid_json, judged.counts.compressed.valid_json) == (12, 6)
    assert judged.verdict == "degraded" and "6 of 12 schemas" in judged.reason


def test_no_key_is_written_twice(client):
    """The bias closes each key so soon that this model would repeat one."""
    schema = {"type": "object", "minProperties": 4, "maxProperties": 4, "additionalProperties": {"const": 1}}
    bias = {str(client.runner.vocabulary.encode('0"')[-1]): 40}
    reply = client.chat.completions.create(
        model="m", messages=HELLO, n=8, seed=0, max_tokens=150, logit_bias=bias, **formatted(schema)
    )
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    "text, repeats",
    [
        ('{"a": 1, "a"', True),
        ('{"a": {"b": [1, "a"]}, "\\u0061"', True),
        ('{"a": "a", "b": {"a": ["a", "a"]}, "c": [{"b": 1}, {"b": 1}]}', False),
        ('{"a\\\\": "\\", \\"a\\\\\\"", "a": 1}', False),
    ],
)
def test_a_key_is_repeated_only_within_its_own_object(text, repeats):
    assert (KeyWatch().after(text.encode()) is None) == repeats


@pytest.mark.parametrize("kind, bound", [("integer", 2**63), ("number", 1.7976931348623157e308)])
def test_bounds_beyond_a_double_s_integers_are_accepted(source, kind, bound):
    schema = {"properties": {"minimum": {"type": kind, "minimum": -bound, "maximum": bound}}, "required": ["minimum"]}
    text = tensorbit.load(source).generate("a", 14, schema=schema | {"type": "object"}, seed=0)
    assert text.strip().startswith('{"minimum":')


@pytest.mark.parametrize(
    "schema", [{"enum": [1234567890123456789]}, {"items": {"const": {"id": -(2**53) - 1}}}, {"minimum": 2**53 + 1}]
)
def test_an_integer_that_the_grammar_would_change_is_refused(source, schema):
    with pytest.raises(tensorbit.TensorbitError, match="beyond 9,007,199,254,740,992"):
        tensorbit.load(source).generate("a", schema=schema)


def test_the_schemas_of_a_request_have_one_limit(client):
    parameters = {"properties": {f"p{index}": {} for index in range(4500)}}
    tools = [{"type": "function", "function": {"name": f"f{index}", "parameters": parameters}} for index in range(4)]
    with pytest.raises(openai.BadRequestError, match="in all, and the limit is 131,072"):
        client.chat.completions.create(model="m", messages=HELLO, tools=tools, tool_choice="required")
