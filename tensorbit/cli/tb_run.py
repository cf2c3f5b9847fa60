"""`tb-run`: text on stdout, everything else on stderr."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tensorbit.cli.common import Parser, add_supplies, guarded, path
from tensorbit.devices import DEVICES
from tensorbit.errors import TensorbitError, say
from tensorbit.progress import printable

MOCK_SIZES = {"hidden": 256, "intermediate": 1024, "layers": 2, "vocab": 100, "seq_len": 64}


def _parser() -> Parser:
    parser = Parser(prog="tb-run", description="Generate text from a pruned model's packed weights.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", type=path, metavar="FILE", help="a model.tbm, packed or original")
    source.add_argument("--model-dir", type=path, metavar="DIR", help="a folder of .tb files, or with a model.tbm")
    source.add_argument("--mock", action="store_true", help="a small random model")
    parser.add_argument("--prompt", default="hello")
    parser.add_argument("--chat", action="store_true", help="put the prompt through the model's chat template")
    parser.add_argument("--image", type=path, help="for a vision model: the image to classify")
    parser.add_argument("--max-tokens", type=int, default=50)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end token")
    parser.add_argument("--threads", type=int, help="default: all cores, up to 16")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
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


def _run(options: argparse.Namespace, file: Path) -> None:
    from tensorbit.formats.opening import open_runnable
    from tensorbit.runtime.model import Model

    if options.image and not options.image.is_file():
        raise TensorbitError(f"There is no image {options.image}. Check the path.")
    model = Model(open_runnable(file, options.config, options.tokenizer), options.device, options.threads)
    if options.image:
        print(printable(model.classify(options.image)))
        return
    sampling = {key: getattr(options, key) for key in ("temperature", "top_k", "top_p", "seed", "ignore_eos", "chat")}
    for piece in model.stream(options.prompt, options.max_tokens, **sampling):
        text = printable(piece) if sys.stdout.isatty() else piece
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
    print(flush=True)
    done = model.statistics
    if done.stopped == "context":
        say(f"Stopped at the model's context limit of {done.prompt_tokens + done.tokens} tokens.")
    speed = f" at {done.tokens_per_second:.1f} tokens/s" if done.steps else ""
    say(f"prompt: {done.prompt_tokens} tokens in {done.prompt_seconds:.2f} s; generated: {done.tokens} tokens{speed}")
