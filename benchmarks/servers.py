"""Start our server or llama.cpp's on a free port of this machine."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
import psutil

from benchmarks.common import ROOT

LLAMA_SERVER = ROOT / ".peers/llama-server/build/bin/llama-server"


@contextmanager
def serving(*command: Any) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    """Yield a client of the server that a command starts, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, headers={"Connection": "close"})
        try:
            while not _ready(client):
                assert process.poll() is None, f"{words} ended"
                time.sleep(0.5)
            yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def _ready(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False
