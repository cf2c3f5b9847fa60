"""`tb-run`: text on stdout, everything else on stderr."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensorbit.cli.common import Parser, add_draft, add_runtime, add_side_files, guarded, path
from tensorbit.errors import TensorbitError, TooLong, first_line, say
from tensorbit.models import tasks
from tensorbit.progress import printable
from tensorbit.schemas import Schema, checked_schema

if TYPE_CHECKING:
    from tensorbit.runtime.generation import Statistics
    from tensorbit.runtime.messages import Prompt
    from tensorbit.runtime.model import Model
    from tensorbit.runtime.runner import Runner

DEFAULT_PROMPT = "hello"
MAX_TURN_TOKENS = 512  # of an answer in a conversation
SAMPLING_OPTIONS = "temperature", "top_k", "top_p", "seed", "ignore_eos", "stop", "repetition_penalty", "schema"
MOCK_SIZES = {"hidden": 256, "intermediate": 1024, "layers": 2, "vocab": 100, "seq_len": 64}


def _parser() -> Parser:
    parser = Parser(prog="tb-run", description="Run a compressed model: generate text, classify, embed or rank.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="FILE", help="a model.tbm, packed or original, or hf://OWNER/NAME")
    source.add_argument("--model-dir", type=path, metavar="DIR", help="a folder of .tb files, or with a model.tbm")
    source.add_argument("--mock", action="store_true", help="a small random model")
    parser.add_argument("--prompt", help=f"default: {DEFAULT_PROMPT}")
    parser.add_argument("--chat", action="store_true", help="put the prompt through the model's chat template")
    parser.add_argument("--interactive", action="store_true", help="hold a conversation, a line at a time")
    parser.add_argument("--system", help="a system message; it implies --chat")
    parser.add_argument("--image", type=path, help="for a vision model: the image to classify")
    parser.add_argument("--passage", action="append", help="for a reranker: a text to score; may be repeated")
    max_tokens_help = f"default: 50, or {MAX_TURN_TOKENS} with --interactive or --json-schema"
    parser.add_argument("--max-tokens", type=int, help=max_tokens_help)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--repetition-penalty", type=float, default=1.0)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    parser.add_argument(
        "--json-schema", metavar="FILE", help="write only JSON that keeps this schema, or one given as JSON"
    )
    parser.add_argument("--seed", type=int)
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end token")
    add_runtime(parser)
    add_draft(parser)
    add_side_files(parser)
    for name, default in MOCK_SIZES.items():
        parser.add_argument(f"--mock-{name.replace('_', '-')}", type=int, default=default, metavar="N")
    parser.add_argument("--temp-dir", type=path, help="where --mock writes its model")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse(sys.argv[1:] if arguments is None else arguments)
    if options.max_tokens is None and options.interactive:
        options.max_tokens = MAX_TURN_TOKENS
    return guarded(lambda: _start(options))


def _start(options: argparse.Namespace) -> None:
    from tensorbit.cpu.jit import announcing_compilation

    with announcing_compilation():
        if options.mock:
            _run_mock(options)
        else:
            _run(options, options.model or options.model_dir)


def _run_mock(options: argparse.Namespace) -> None:
    from tensorbit.legacy.mock import write_mock_model

    if options.temp_dir:
        options.temp_dir.mkdir(parents=True, exist_ok=True)
    sizes = {name: getattr(options, f"mock_{name}") for name in MOCK_SIZES}
    with tempfile.TemporaryDirectory(dir=options.temp_dir) as folder:
        file = Path(folder, "model.tbm")
        write_mock_model(file, **sizes)
        say("The mock model is random, so its text is noise.")
        _run(options, file)


def _run(options: argparse.Namespace, file: str | Path) -> None:
    from tensorbit.formats.opening import open_runnable
    from tensorbit.runtime.model import Model, locate, start_runner

    if options.image and not options.image.is_file():
        raise TensorbitError(f"There is no image {options.image}. Check the path.")
    options.schema = None if options.json_schema is None else _read_schema(options.json_schema)
    store = open_runnable(locate(file), options.config, options.tokenizer)
    runner = start_runner(store, options.device, options.threads, options.draft)
    model = Model(runner)
    prompt = DEFAULT_PROMPT if options.prompt is None else options.prompt
    system = [] if options.system is None else [{"role": "system", "content": options.system}]

    if options.image:
        print(printable(_label_lines(model.classify(image=options.image))))
    elif runner.task in tasks.ENCODERS or options.passage:
        if options.interactive or options.chat or options.system or options.json_schema:
            runner.require(tasks.LANGUAGE)
        print(printable(_encoder_output(model, runner.task, prompt, options.passage)))
    elif options.interactive:
        _converse(model, runner, system, options)
    elif system or options.chat:
        _generate(model, [*system, _user_message(prompt)], options)
    else:
        _generate(model, prompt, options)


def _read_schema(file_or_json: str) -> Schema:
    from tensorbit.data.decoding import open_text

    text = file_or_json
    if not text.lstrip().startswith("{"):
        with open_text(path(file_or_json)) as file:
            text = file.read()
    try:
        return checked_schema(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise TensorbitError(f"--json-schema is not valid JSON: {first_line(error)}.") from error


def _user_message(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _encoder_output(model: "Model", task: str, text: str, passages: list[str] | None) -> str:
    if passages:
        return "\n".join(f"{score:.4f}" for score in model.rerank(text, passages))
    if task == tasks.EMBEDDINGS:
        return json.dumps(model.embed(text).tolist())
    if task == tasks.TOKENS:
        return "\n".join(f"{word}\t{label}" for word, label in model.classify(text))
    return _label_lines(model.classify(text))


def _label_lines(labels: str | list[str]) -> str:
    return labels if isinstance(labels, str) else "\n".join(labels)


def _converse(model: "Model", runner: "Runner", messages: list[dict[str, str]], options: argparse.Namespace) -> None:
    runner.encode([*messages, _user_message("a")])  # a model that cannot chat fails before anyone types
    if sys.stdin.isatty():
        say("Ctrl-D ends the conversation.")
    for line in itertools.chain([options.prompt or ""], _typed_lines()):
        if not line.strip():
            continue
        try:
            messages = _fit_context(runner, [*messages, _user_message(line.rstrip("\r\n"))])
        except TooLong as error:
            say(f"error: {error}")
        else:
            answer = _generate(model, messages, options)
            messages.append({"role": "assistant", "content": answer})


def _fit_context(runner: "Runner", messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """Drop the oldest turns until the answer has an eighth of the context, or only the latest message is left."""
    system = [message for message in messages if message["role"] == "system"]
    turns = messages[len(system) :]
    while len(turns) > 1:
        try:
            runner.encode(system + turns, spare=runner.engine.context // 8)
            break
        except TooLong:
            turns = turns[2:]  # a question and its answer
    kept = system + turns
    if len(turns) == 1:
        runner.encode(kept)  # raises if even this is too long
    if len(kept) < len(messages):
        say("The context is full, so the oldest turns are forgotten.")
    return kept


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        yield line


def _generate(model: "Model", prompt: "Prompt", options: argparse.Namespace) -> str:
    """Stream an answer to stdout, and return it."""
    sampling = {name: getattr(options, name) for name in SAMPLING_OPTIONS}
    pieces = []
    for piece in model.stream(prompt, options.max_tokens, **sampling):
        pieces.append(piece)
        shown = printable(piece) if sys.stdout.isatty() else piece
        sys.stdout.buffer.write(shown.encode())
        sys.stdout.flush()
    print(flush=True)
    _report(model.statistics)
    if options.schema is not None and model.statistics.stopped != "end":
        raise TensorbitError("The JSON is cut short. Raise --max-tokens, or give the schema's strings a maxLength.")
    return "".join(pieces)


def _report(statistics: "Statistics") -> None:
    if statistics.stopped == "context":
        say(f"Stopped at the model's context limit of {statistics.prompt_tokens + statistics.tokens} tokens.")
    cached = f" ({statistics.cached_tokens} cached)" if statistics.cached_tokens else ""
    speed = f" at {statistics.tokens_per_second:.1f} tokens/s" if statistics.steps else ""
    kept = f"; {statistics.kept_share:.0%} of {statistics.guesses} guesses kept" if statistics.guesses else ""
    say(
        f"prompt: {statistics.prompt_tokens} tokens{cached} in {statistics.prompt_seconds:.2f} s; "
        f"generated: {statistics.tokens} tokens{speed}{kept}"
    )
