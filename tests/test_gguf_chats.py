"""A chat has the prompt and the tokens that transformers gives it, in the real llama-server and the real Ollama."""

import json
import os
import re

import pytest
import tiny
import torch
import transformers
from llama_tools import CHATML, llama_server, make_source, serving
from tokenizer_families import AWKWARD, make_tokenizer
from tokenizers import AddedToken

from tensorbit.models.source import open_source
from tensorbit.models.vocabulary import Vocabulary

OLLAMA = tiny.ROOT / ".peers/ollama/bin/ollama"
MARKS = ["<|im_start|>", "<|im_end|>"]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TOOLS = "{% if tools %}Tools:{% for t in tools %}\n {{ t | tojson }}{% endfor %};{% endif %}"
REPLY = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
THINKER = (
    "Today is {{ strftime_now('%d %B %Y') }}, so {{ 'rest' if enable_thinking is false else 'think' }}."
    + TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    + '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
    + "{% endfor %}<|im_end|>\n{% endfor %}"
    + REPLY
    + "{% if enable_thinking is false %}<think></think>{% endif %}"
)
STRICT = (
    "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
)
PARAMETERS = {"type": "object", "required": ["sacks"], "properties": {"sacks": {"type": "integer"}}}
WEIGH = {"type": "function", "function": {"name": "weigh", "description": "Weigh sacks.", "parameters": PARAMETERS}}
CALL = '<tool_call>\n{"name": "weigh", "arguments": {"sacks": 3}}\n</tool_call>'


def chat(*roles):
    return [{"role": role, "content": f"the words {index}"} for index, role in enumerate(roles)]


def export(cli, folder, tokenizer, model="llama2", **sizes):
    source = make_source(folder / "fine-tune", model, **sizes)
    tokenizer.save_pretrained(source)
    file = folder / "out/model.gguf"
    return file, cli("export", source, "--format", "gguf", "--output", file).err


def swallowing():
    """As Phi-3's."""
    marks = [AddedToken(mark, rstrip=True, normalized=False) for mark in MARKS]
    return make_tokenizer("llama2", "{{ bos_token }}" + CHATML, special=[*marks, "<|endoftext|>"])


def with_own_variables():
    tokenizer = make_tokenizer("qwen", "{{ pad_token }}" + CHATML, special=[*MARKS, "<pad>"])
    tokenizer.pad_token = "<pad>"
    return tokenizer


@pytest.mark.parametrize(
    "make, note",
    [
        (lambda: make_tokenizer("llama3", "{{ bos_token }}" + CHATML, MARKS), None),
        (lambda: make_tokenizer("llama3", CHATML, MARKS), "write that token before a plain prompt"),
        (lambda: make_tokenizer("qwen", "{{ bos_token }}" + CHATML, MARKS), None),
        (lambda: make_tokenizer("llama2", STRICT), None),
        (lambda: make_tokenizer("mistral", STRICT), "start a plain prompt with a space"),
        (lambda: make_tokenizer("qwen", {"default": CHATML, "tool_use": TOOLS + CHATML}, MARKS), None),
        (swallowing, None),
        (with_own_variables, None),
    ],
    ids=["start", "no start", "start in the template", "spaces", "first space", "named", "phi-3", "variables"],
)
def test_llama_server_gives_a_chat_the_tokens_that_transformers_does(make, note, cli, tmp_path):
    tokenizer = make()
    file, notes = export(cli, tmp_path, tokenizer, bos_token_id=0)  # a config's start token is often stale
    assert note in notes if note else "llama.cpp" not in notes
    request = {"messages": chat("user", "assistant", "user")}
    if isinstance(tokenizer.chat_template, dict):
        request["tools"] = [WEIGH]
    expected = tokenizer.apply_chat_template(request["messages"], request.get("tools"), add_generation_prompt=True)
    with llama_server(file) as server:
        prompt = server.post("/apply-template", json=request).json()["prompt"]
        tokens = server.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]
    assert tokens == expected["input_ids"]


@pytest.mark.parametrize("settings", [{"legacy": False}, {"legacy": True}, {}, {"add_prefix_space": False}])
def test_llama_2_s_spaces_follow_its_settings_as_in_transformers(settings, llama_cpp, cli, tmp_path):
    source = make_source(tmp_path / "source", "llama2")
    file = source / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings | {"tokenizer_class": "LlamaTokenizer"}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    vocabulary = Vocabulary(open_source(source))
    assert [vocabulary.encode(text) for text in AWKWARD] == [tokenizer.encode(text) for text in AWKWARD]
    cli("export", source, "--format", "gguf", "--output", tmp_path / "model.gguf")
    prompt = vocabulary.chat(chat("user")).removeprefix("<s>")
    tokens = json.loads(llama_cpp("llama-tokenize", "--model", tmp_path / "model.gguf", "--prompt", prompt, "--ids"))
    assert tokens == tokenizer.apply_chat_template(chat("user"), add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not OLLAMA.exists():
        assert not os.environ.get("REQUIRE_LLAMA_CPP"), "Ollama is not installed"
        pytest.skip("Ollama is not installed: `make .peers/ollama/bin/ollama` gets conda-forge's")
    home = tmp_path_factory.mktemp("ollama")
    environment = {"HOME": home, "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}
    with serving([OLLAMA, "serve"], home, "/api/version", **environment) as client:
        yield client


def create(ollama, file):
    """Returns what sends the new model a chat."""
    name = file.parent.parent.name[-30:].lower().strip("_")
    tiny.call([OLLAMA, "create", name], file.parent, OLLAMA_HOST=str(ollama.base_url), HOME=str(file.parent))

    def ask(messages, options=None, **request):
        options = {"num_thread": 1, "num_predict": 20, "temperature": 0} | (options or {})
        request |= {"model": name, "messages": messages, "stream": False, "options": options}
        return ollama.post("/api/chat", json=request).raise_for_status().json()

    ask.name = name
    ask.prompt = lambda *args, **more: ask(*args, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]
    return ask


def thinker(cli, folder, *answer, template=THINKER):
    """A model that answers any chat with these tokens."""
    tokenizer = make_tokenizer("qwen", template, MARKS, added=["<think>", "</think>", CALL])
    tokens = tokenizer.convert_tokens_to_ids([":", *answer, "<|im_end|>"])

    def script(model):
        table = model.get_input_embeddings().weight.normal_()
        model.get_output_embeddings().weight[torch.tensor(tokens[1:])] += table[torch.tensor(tokens[:-1])]
        model.generation_config = transformers.GenerationConfig(do_sample=True, temperature=0.15, top_k=7)

    sizes = {"edit": script, "tie_word_embeddings": False, "max_position_embeddings": 512}
    return export(cli, folder, tokenizer, "qwen3", **sizes)[0], tokenizer


def without_json_spaces(text):
    """Ollama writes JSON without them."""
    return re.sub(r'(?<=["}\]])([:,]) ', r"\1", text)


def test_ollama_writes_each_kind_of_chat_as_transformers_does(ollama, cli, tmp_path):
    file, tokenizer = thinker(cli, tmp_path, "<think>", "u", "m", "</think>", "F", "i", "n")
    ask = create(ollama, file)
    calls = [{"function": {"name": "weigh", "arguments": {"sacks": sacks}}} for sacks in (3, 4)]
    round_of_calls = [*chat("user"), {"role": "assistant", "content": "", "tool_calls": calls}, *chat("tool", "tool")]
    chats = [chat("user"), chat("system", "user", "assistant", "user"), chat("assistant", "user"), round_of_calls]
    chats.append(round_of_calls + chat("assistant", "user"))
    for messages in chats:
        for think in (True, False):
            for tools in (None, [WEIGH, WEIGH]):
                options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": think}
                expected = tokenizer.apply_chat_template(messages, tools, **options)
                prompt = ask.prompt(messages, think=think, tools=tools)
                assert without_json_spaces(prompt) == without_json_spaces(expected)
    assert "currentDate" in file.with_name("Modelfile").read_text()

    answer = ask(chat("user"), think=True)["message"]
    assert (answer["thinking"], answer["content"]) == ("um", "Fin")
    assert "thinking" not in ask(chat("user"), think=False)["message"]
    assert re.search(r"temperature +0.15", ollama.post("/api/show", json={"model": ask.name}).json()["parameters"])

    long_chat = chat(*["user", "assistant"] * 40, "user")
    for context in (256, 264, 272):  # so that each role is the oldest that is kept
        prompt = ask.prompt(long_chat, {"num_ctx": context}, think=True)
        kept = long_chat[-prompt.count("the words") :]
        assert len(kept) < len(long_chat)
        assert prompt == tokenizer.apply_chat_template(kept, add_generation_prompt=True, tokenize=False)


def test_llama_server_reads_a_call_that_the_template_only_describes(cli, tmp_path):
    file, tokenizer = thinker(cli, tmp_path, CALL, template="Call in <tool_call> tags." + TOOLS + TURNS + REPLY)
    request = {"messages": chat("system", "user"), "tools": [WEIGH], "temperature": 0, "max_tokens": 1}
    expected = tokenizer.apply_chat_template(request["messages"], [WEIGH], add_generation_prompt=True, tokenize=False)
    with llama_server(file) as server:
        assert server.post("/apply-template", json=request).json()["prompt"] == expected
        message = server.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"sacks": 3}


def test_ollama_reads_a_call(ollama, cli, tmp_path):
    ask = create(ollama, thinker(cli, tmp_path, CALL)[0])
    (call,) = ask(chat("user"), tools=[WEIGH])["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("weigh", {"sacks": 3})


def test_ollama_bends_a_strict_template_to_any_chat(ollama, cli, tmp_path):
    tokenizer = make_tokenizer("llama2", STRICT)
    ask = create(ollama, export(cli, tmp_path, tokenizer)[0])
    messages = chat("user", "assistant", "user")
    assert ask(messages)["prompt_eval_count"] == len(tokenizer.apply_chat_template(messages)["input_ids"])
    assert ask.prompt(chat("assistant", "user")) == "[INST]  [/INST]the words 0</s>[INST] the words 1 [/INST]"
    assert ask.prompt(chat("system", "user")) == "[INST] the words 0\n\nthe words 1 [/INST]"


def test_ollama_takes_tools_where_a_turn_may_have_only_one_call(ollama, cli, tmp_path):
    one_call = "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('One call') }}{% endfor %}"
    tokenizer = make_tokenizer("qwen", one_call + THINKER, MARKS)
    ask = create(ollama, export(cli, tmp_path, tokenizer, "qwen3", max_position_embeddings=1024)[0])
    call = {"function": {"name": "weigh", "arguments": {"sacks": 3}}}
    messages = [*chat("user"), {"role": "assistant", "content": "", "tool_calls": [call]}, *chat("tool")]
    expected = tokenizer.apply_chat_template(messages, [WEIGH], add_generation_prompt=True, tokenize=False)
    assert without_json_spaces(ask.prompt(messages, tools=[WEIGH], think=True)) == without_json_spaces(expected)


def test_ollama_gets_the_date_wherever_the_template_has_it(ollama, cli, tmp_path):
    tokenizer = make_tokenizer("qwen", TURNS + "{{ strftime_now('%b %y') }}" + REPLY, MARKS)
    ask = create(ollama, export(cli, tmp_path, tokenizer, "qwen3")[0])
    expected = tokenizer.apply_chat_template(chat("user"), add_generation_prompt=True, tokenize=False)
    assert ask.prompt(chat("user")) == expected
