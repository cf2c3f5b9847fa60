"""`tb-run`: text on stdout, everything else on stderr."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorbit.cli.common import Parser, add_runtime, add_supplies, guarded, path
from tensorbit.errors import TensorbitError, TooLong, say
from tensorbit.models import tasks
from tensorbit.progress import printable

if TYPE_CHECKING:
    from tensorbit.runtime.model import Model
    from tensorbit.runtime.runner import Runner

TOKENS, TURN_TOKENS = 50, 512
SAMPLING = "temperature", "top_k", "top_p", "seed", "ignore_eos", "stop", "repetition_penalty"
MOCK_SIZES = {"hidden": 256, "intermediate": 1024, "layers": 2, "vocab": 100, "seq_len": 64}


def _parser() -> Parser:
    parser = Parser(prog="tb-run", description="Generate text from a pruned model's packed weights.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="FILE", help="a model.tbm, packed or original, or hf://OWNER/NAME")
    source.add_argument("--model-dir", type=path, metavar="DIR", help="a folder of .tb files, or with a model.tbm")
    source.add_argument("--mock", action="store_true", help="a small random model")
    parser.add_argument("--prompt", help="default: hello")
    parser.add_argument("--chat", action="store_true", help="put the prompt through the model's chat template")
    parser.add_argument("--interactive", action="store_true", help="hold a conversation, a line at a time")
    parser.add_argument("--system", help="a system message; it implies --chat")
    parser.add_argument("--image", type=path, help="for a vision model: the image to classify")
    parser.add_argument("--passage", action="append", help="for a reranker: a text to score; may be repeated")
    parser.add_argument("--max-tokens", type=int, help=f"default: {TOKENS}, or {TURN_TOKENS} with --interactive")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--repetition-penalty", type=float, default=1.0)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end token")
    add_runtime(parser)
    add_supplies(parser)
    for name, default in MOCK_SIZES.items():
        parser.add_argument(f"--mock-{name.replace('_', '-')}", type=int, default=default, metavar="N")
    parser.add_argument("--temp-dir", type=path, help="where --mock writes its model")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse(sys.argv[1:] if arguments is None else arguments)
    return guarded(lambda: _mock(options) if options.mock else _run(options, options.model or options.model_dir))


def _mock(options: argparse.Namespace) -> None:
    from tensorbit.legacy.mock import write_mock_model

    if options.temp_dir:
        options.temp_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.temp_dir) as folder:
        write_mock_model(Path(folder, "model.tbm"), **{name: getattr(options, f"mock_{name}") for name in MOCK_SIZES})
        say("The mock model is random, so its text is noise.")
        _run(options, Path(folder, "model.tbm"))


def _run(options: argparse.Namespace, file: str | Path) -> None:
    from tensorbit.formats.opening import open_runnable
    from tensorbit.runtime.model import locate
    from tensorbit.runtime.runner import Runner

    if options.image and not options.image.is_file():
        raise TensorbitError(f"There is no image {options.image}. Check the path.")
    model = Runner(open_runnable(locate(file), options.config, options.tokenizer), options.device, options.threads)
    if options.image:
        print(printable(_public(model).classify(image=options.image)))
        return
    if model.task in tasks.ENCODERS or options.passage:
        print(printable(_encode(model, options)))
        return
    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    if options.interactive:
        _converse(model, messages, options)
    else:
        prompt = "hello" if options.prompt is None else options.prompt
        _write(model, [*messages, {"role": "user", "content": prompt}] if messages or options.chat else prompt, options)


def _public(runner: "Runner") -> "Model":
    from tensorbit.runtime.model import Model

    return Model(runner)


def _encode(model: "Runner", options: argparse.Namespace) -> str:
    text = "hello" if options.prompt is None else options.prompt
    if options.interactive or options.chat or options.system:
        model.require(tasks.LANGUAGE)
    if options.passage:
        return "\n".join(f"{score:.4f}" for score in _public(model).rerank(text, options.passage))
    if model.task == tasks.EMBEDDINGS:
        return json.dumps(_public(model).embed(text).tolist())
    found = _public(model).classify(text)
    return found if isinstance(found, str) else "\n".join(map("\t".join, found))


def _converse(model: "Runner", messages: list[dict[str, str]], options: argparse.Namespace) -> None:
    model.encode([*messages, {"role": "user", "content": "a"}])  # before anyone types
    if sys.stdin.isatty():
        say("Ctrl-D ends the conversation.")
    for line in filter(str.strip, itertools.chain([options.prompt or ""], _typed())):
        try:
            messages = _fitting(model, [*messages, {"role": "user", "content": line.rstrip("\r\n")}])
        except TooLong as error:
            say(f"error: {error}")
        else:
            messages.append({"role": "assistant", "content": _write(model, messages, options)})


def _fitting(model: "Runner", messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """Without its oldest turns, if they leave the answer under an eighth of the context."""
    opening = int(messages[0]["role"] == "system")
    for first in range(opening, len(messages), 2):
        kept, latest = [*messages[:opening], *messages[first:]], first == len(messages) - 1
        with suppress(*() if latest else [TooLong]):
            model.encode(kept, spare=1 if latest else model.engine.context // 8)
            break
    if first > opening:
        say("The context is full, so the oldest turns are forgotten.")
    return kept


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line


def _write(model: "Runner", prompt: Any, options: argparse.Namespace) -> str:
    count = (TURN_TOKENS if options.interactive else TOKENS) if options.max_tokens is None else options.max_tokens
    pieces = []
    for piece in _public(model).stream(prompt, count, **{key: getattr(options, key) for key in SAMPLING}):
        pieces.append(piece)
        sys.stdout.buffer.write((printable(piece) if sys.stdout.isatty() else piece).encode())
        sys.stdout.flush()
    print(flush=True)
    done = model.statistics
    if done.stopped == "context":
        say(f"Stopped at the model's context limit of {done.prompt_tokens + done.tokens} tokens.")
    speed = f" at {done.tokens_per_second:.1f} tokens/s" if done.steps else ""
    read = f"{done.prompt_tokens} tokens{f' ({done.cached_tokens} cached)' if done.cached_tokens else ''}"
    say(f"prompt: {read} in {done.prompt_seconds:.2f} s; generated: {done.tokens} tokens{speed}")
    return "".join(pieces)
