"""One revision of a repository: fetch its files with resume and a checksum."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import huggingface_hub
import tenacity
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from tensorbit.errors import TensorbitError, say
from tensorbit.formats.store import MAX_INDEX
from tensorbit.progress import Progress

T = TypeVar("T")
ATTEMPTS = 8  # in a row, without a byte gained
TIMEOUT = 60.0


class Unreachable(TensorbitError):
    """The Hub gave no answer, as opposed to a refusal."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    kind: str = "model"

    def url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, file, revision=self.revision, repo_type=self.kind)

    def patiently(self, action: Callable[[], T], attempts: int = ATTEMPTS, gained: Callable[[], int] = int) -> T:
        """Retry what may pass, and explain what will not. Messages hold no URL: those may be signed."""
        last_gain, held = 0, gained()

        def failures(state: tenacity.RetryCallState) -> int:
            nonlocal last_gain, held
            if gained() > held:
                last_gain, held = state.attempt_number, gained()
            return state.attempt_number - last_gain

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=lambda state: failures(state) >= attempts,
            wait=lambda state: _asked_pause(state) or 0.125 * 2 ** failures(state),
            reraise=True,
        )
        try:
            return retrying(action)
        except (errors.OfflineModeIsEnabled, httpx2.TransportError) as error:
            cause = type(error).__name__
        except errors.HfHubHTTPError as error:
            if not _may_pass(error):
                raise TensorbitError(self._refusal(error, error.response.status_code)) from None
            cause = f"HTTP {error.response.status_code}"
        except (errors.HFValidationError, errors.FileMetadataError):
            raise TensorbitError(f"{self.name} is neither a folder nor a Hub id. Check the spelling.") from None
        raise Unreachable(
            f"Cannot reach the Hub for {self.name} ({cause}). Check the network and HF_HUB_OFFLINE, "
            "then run the same command: what has arrived is kept."
        )

    def _refusal(self, error: Exception, status: int) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on the Hub, and set HF_TOKEN to a token of that account."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision}. Check `revision`."
        return (
            f"{self.name} is no local folder, and the Hub does not serve it or the file asked for (HTTP {status}). "
            "Check the spelling; for a private or gated repository, set HF_TOKEN."
        )

    def describe(self, file: str, attempts: int = ATTEMPTS) -> dict[str, Any]:
        found = self.patiently(lambda: huggingface_hub.get_hf_file_metadata(self.url(file), timeout=TIMEOUT), attempts)
        if found.size is None or not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", found.etag or ""):
            raise TensorbitError(f"The Hub gives no size or checksum for {file} of {self.name}. Check HF_ENDPOINT.")
        return {"size": found.size, "etag": found.etag, "revision": found.commit_hash}

    def chunks(self, file: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        span = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        headers = {**build_hf_headers(), "Accept-Encoding": "identity", **span}
        with get_session().stream(
            "GET", self.url(file), headers=headers, follow_redirects=True, timeout=TIMEOUT
        ) as reply:
            hf_raise_for_status(reply)
            at = start if reply.status_code == 206 else 0  # a server may ignore the range
            for chunk in reply.iter_bytes():
                yield chunk[max(0, start - at) : None if stop is None else stop - at]
                at += len(chunk)
                if stop is not None and at >= stop:
                    return

    def read(self, file: str, stop: int | None = None) -> bytes:
        return self.patiently(lambda: b"".join(self.chunks(file, 0, stop)))

    def read_small(self, file: str, listed: dict[str, Any]) -> bytes:
        for _ in range(3):
            data = self.read(file)
            if _checksum(io.BytesIO(data), listed).hexdigest() == listed["etag"]:
                return data
        raise self._corrupt(file)

    def header(self, file: str, size: int) -> io.BytesIO:
        """The start of a safetensors file, up to its first weight."""
        length = int.from_bytes(self.read(file, 8), "little")
        return io.BytesIO(self.read(file, min(size, 8 + length if length <= MAX_INDEX else 8)))

    def fetch(self, file: str, listed: dict[str, Any], path: Path) -> None:
        """Bring a file to `path`, going on from whatever an earlier run left."""
        if is_whole(path, listed):
            return
        partial = path.with_name(f"{path.name}.download")
        path.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(3):
            with partial.open("ab") as out:
                progress = Progress(f"download {file}", listed["size"], out.tell())

                def append(out: Any = out, progress: Progress = progress) -> None:
                    if out.tell() < listed["size"]:
                        for chunk in self.chunks(file, out.tell()):
                            progress.advance(out.write(chunk))
                            out.flush()
                    if out.tell() < listed["size"]:
                        raise httpx2.ReadError("the reply ended early")

                self.patiently(append, gained=out.tell)
                os.fsync(out.fileno())
            if is_whole(partial, listed):
                partial.replace(path)
                return
            say(f"{file} arrived with a wrong checksum; fetching it again.")
            partial.unlink()
        raise self._corrupt(file)

    def _corrupt(self, file: str) -> TensorbitError:
        return TensorbitError(f"{file} of {self.name} keeps arriving with a wrong checksum. Check any proxy or mirror.")


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, httpx2.TransportError)


def _asked_pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    wait = error.response.headers.get("Retry-After", "") if isinstance(error, errors.HfHubHTTPError) else ""
    return min(int(wait), 300) + 0.01 if wait.isdigit() else 0


def _checksum(file: Any, listed: dict[str, Any]) -> Any:
    """An LFS file's etag is its sha256; a small file's is its git object id."""
    lfs = len(listed["etag"]) == 64
    return hashlib.file_digest(file, lambda: hashlib.sha256() if lfs else hashlib.sha1(b"blob %d\0" % listed["size"]))


def is_whole(path: Path, listed: dict[str, Any]) -> bool:
    if not path.is_file() or path.stat().st_size != listed["size"]:
        return False
    with path.open("rb") as file:
        return bool(_checksum(file, listed).hexdigest() == listed["etag"])
