"""`tensorbit serve`: check the flags, load the model, and listen."""

import argparse
import os
import signal
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tensorbit.cli.common import Parser, add_draft, add_runtime, add_side_files
from tensorbit.errors import TensorbitError, say, warn
from tensorbit.machine import free_memory
from tensorbit.models.tasks import EMBEDDINGS, LANGUAGE, SCORES
from tensorbit.progress import printable
from tensorbit.serve.limits import Limits

if TYPE_CHECKING:
    from tensorbit.runtime.runner import Runner

KEY_VARIABLE = "TENSORBIT_API_KEY"
MAX_PARALLEL = 48  # of the 64 tokens in a step. The rest are for prompts.
WARM_UP_TOKENS = 6  # enough for a draft to be asked
SHUTDOWN_SECONDS = 20  # Kubernetes kills a process after 30


def _parser() -> Parser:
    parser = Parser(prog="tensorbit serve", description="Serve a model through OpenAI's API.")
    parser.add_argument("--model", required=True, metavar="FILE", help="a model.tbm, or hf://OWNER/NAME")
    parser.add_argument("--name", help="its id in requests (default: its source's name)")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    key_help = f"prefer {KEY_VARIABLE}, which other users cannot see"
    parser.add_argument("--api-key", default=os.environ.get(KEY_VARIABLE), help=key_help)
    for flag, default, text in (
        ("--parallel", Limits.parallel, f"answers that run at once, up to {MAX_PARALLEL}"),
        ("--max-queue", Limits.queue, "answers that wait; more get 429"),
        ("--max-body-bytes", Limits.body_bytes, "a larger request gets 413"),
        ("--max-cache-mb", Limits.cache_bytes >> 20, "for all KV caches; a request that needs more gets 413"),
        ("--max-tokens", Limits.max_tokens, "for a chat that names no limit"),
        ("--shutdown-seconds", SHUTDOWN_SECONDS, "that answers get to finish after SIGTERM"),
    ):
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{text} ({default})")
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long to embed or rank")
    add_runtime(parser)
    add_draft(parser)
    add_side_files(parser)
    return parser


def _limits(parser: Parser, options: argparse.Namespace) -> Limits:
    limits = Limits(
        parallel=options.parallel,
        queue=options.max_queue,
        body_bytes=options.max_body_bytes,
        cache_bytes=options.max_cache_mb << 20,
        max_tokens=options.max_tokens,
        truncate=options.truncate,
    )
    positive = min(limits.body_bytes, limits.cache_bytes, limits.max_tokens, options.shutdown_seconds) > 0
    if not (1 <= limits.parallel <= MAX_PARALLEL and limits.queue >= 0 and positive):
        parser.error(f"--parallel must be from 1 to {MAX_PARALLEL}, --max-queue 0 or more, and other limits above 0")
    return limits


def serve(arguments: list[str]) -> None:
    parser = _parser()
    options = parser.parse(arguments)
    limits = _limits(parser, options)
    if not 0 <= options.port <= 65535 or options.api_key == "":
        parser.error("--port must be from 0 to 65535, and an API key must not be empty")
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise TensorbitError("serve needs the `serve` extra. Install tensorbit[serve].")
    from tensorbit.cpu.jit import announcing_compilation
    from tensorbit.formats.opening import open_runnable
    from tensorbit.runtime.model import locate, start_runner
    from tensorbit.serve.app import make_app
    from tensorbit.serve.server import Server

    # The port is taken before the model loads, which may take a minute.
    with _bind(options.host, options.port) as listener:
        store = open_runnable(locate(options.model), options.config, options.tokenizer)
        store.mapper.copies = 2 * sum(map(store.stored_bytes, store.entries)) < free_memory()
        with announcing_compilation():
            runner = start_runner(store, options.device, options.threads, options.draft)
            _warm_up(runner)
        name = options.name or store.source_name or store.path.stem
        store.path = Path(name)  # messages to clients may quote it
        app = make_app(runner, name, limits, options.api_key)

        host, port = listener.getsockname()[:2]
        loopback = host.startswith("127.") or host == "::1"
        if not (options.api_key or loopback):
            warn(f"Anyone who can reach this port can use the model. Set {KEY_VARIABLE}.")
        server = Server(app, options.shutdown_seconds)
        # uvicorn raises the signal again once the answers have finished, which must not kill the process.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen()
        url_host = f"[{host}]" if ":" in host else host
        say(printable(f"Serving {name} at http://{url_host}:{port}/v1"))
        server.run([listener])


def _warm_up(runner: "Runner") -> None:
    """A first call compiles the kernels, and shows any fault before a client does."""
    from tensorbit.runtime.model import Model

    if runner.task == LANGUAGE:
        Model(runner).generate("a", WARM_UP_TOKENS, ignore_eos=True)
    elif runner.task == EMBEDDINGS:
        Model(runner).embed("a")
    elif runner.task == SCORES:
        Model(runner).rerank("a", ["a"])
    else:
        raise TensorbitError(f"The server has no route for {runner.store.path}. Use tb-run, or tensorbit.load.")


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise TensorbitError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --port or --host.") from error
    return listener
