"""One revision of a repository: fetch its files with resume and a checksum."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import huggingface_hub
import tenacity
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, parse_ratelimit_headers

from tensorbit.artifacts import link
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.store import MAX_INDEX
from tensorbit.progress import Progress

T = TypeVar("T")
ATTEMPTS = 8  # in a row, without a byte gained
TIMEOUT = 60.0
ETAG = "[0-9a-f]{40}|[0-9a-f]{64}"
AT_ONCE = 4  # files
LARGEST_PLAIN = 50_000_000_000  # bytes. The Hub serves a larger file only through Xet.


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
            if error.response.status_code == 429:
                raise Unreachable(
                    f"The Hub's rate limit holds up {self.name}. Set HF_TOKEN for a higher one, or run the same "
                    "command later: what has arrived is kept."
                ) from None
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
        if found.size is None or not re.fullmatch(ETAG, found.etag or ""):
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

    def cached(self, file: str) -> Path | None:
        """In the user's Hugging Face cache, unchecked."""
        with suppress(errors.HFValidationError):
            found = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision, repo_type=self.kind)
            return Path(found) if isinstance(found, str) else None
        return None

    def _sound_copy(self, file: str, listed: dict[str, Any]) -> Path | None:
        """The cache keeps a file under its checksum, so another commit's may serve."""
        blob = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type=self.kind), "blobs", listed["etag"]
        )
        return next((path.resolve() for path in {self.cached(file) or blob, blob} if is_whole(path, listed)), None)

    def read_small(self, file: str, listed: dict[str, Any]) -> bytes:
        if copy := self._sound_copy(file, listed):
            return copy.read_bytes()
        for _ in range(3):
            data = self.read(file)
            if _checksum(io.BytesIO(data), listed).hexdigest() == listed["etag"]:
                return data
        raise self._corrupt(file)

    def header(self, file: str, size: int) -> io.BytesIO:
        """The start of a safetensors file, up to its first weight."""
        if (copy := self.cached(file)) and copy.stat().st_size == size:
            with copy.open("rb") as held:
                return io.BytesIO((start := held.read(8)) + held.read(min(int.from_bytes(start, "little"), MAX_INDEX)))
        length = int.from_bytes(self.read(file, 8), "little")
        return io.BytesIO(self.read(file, min(size, 8 + length if length <= MAX_INDEX else 8)))

    def fetch_all(self, files: dict[str, Any], folder: Path) -> None:
        """Several at once. Unlike an executor's, these threads do not hold up Ctrl-C."""
        with ThreadPool(AT_ONCE) as pool:
            pool.starmap(self.fetch, [(name, listed, folder / name) for name, listed in files.items()], 1)

    def _fetch_through_xet(self, file: str, listed: dict[str, Any], path: Path) -> None:
        """It lands in the user's cache, and does not resume in mid-file."""
        options: Any = {"revision": self.revision, "repo_type": self.kind}
        self.patiently(lambda: huggingface_hub.hf_hub_download(self.name, file, **options))
        if not (copy := self._sound_copy(file, listed)):
            raise self._corrupt(file)
        link(copy, path)

    def fetch(self, file: str, listed: dict[str, Any], path: Path) -> None:
        """Bring a file to `path`, going on from whatever an earlier run left."""
        if is_whole(path, listed):
            return
        if copy := self._sound_copy(file, listed):
            return link(copy, path)
        if listed["size"] > LARGEST_PLAIN:
            return self._fetch_through_xet(file, listed, path)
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
        status = error.response.status_code
        # A signed address that the Hub sent us to has expired. The next attempt asks for a new one.
        expired = status == 403 and bool(error.response.history) and "X-Error-Code" not in error.response.headers
        return status in (408, 429) or status >= 500 or expired
    return isinstance(error, httpx2.TransportError)


def _asked_pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    wait, limit = error.response.headers.get("Retry-After", ""), parse_ratelimit_headers(error.response.headers)
    if not wait.isdigit() and limit and error.response.status_code == 429:
        wait = str(limit.reset_in_seconds)
    if wait.isdigit() and int(wait) > 5:
        say(f"The Hub asks for a pause of {wait} s.")
    return min(int(wait), 600) + 0.01 if wait.isdigit() else 0


def _checksum(file: Any, listed: dict[str, Any]) -> Any:
    """An LFS file's etag is its sha256; a small file's is its git object id."""
    lfs = len(listed["etag"]) == 64
    return hashlib.file_digest(file, lambda: hashlib.sha256() if lfs else hashlib.sha1(b"blob %d\0" % listed["size"]))


def is_whole(path: Path, listed: dict[str, Any]) -> bool:
    if not path.is_file() or path.stat().st_size != listed["size"]:
        return False
    with path.open("rb") as file:
        return bool(_checksum(file, listed).hexdigest() == listed["etag"])


def describe_copy(path: Path) -> dict[str, Any]:
    """What `Repository.describe` would say of a file in the cache, whose blob is named for its checksum."""
    listed: dict[str, Any] = {"size": path.stat().st_size, "etag": path.resolve().name}
    if not re.fullmatch(ETAG, listed["etag"]):  # a cache without links
        with path.open("rb") as file:
            listed["etag"] = _checksum(file, listed | {"etag": "0" * 64 * (path.suffix == ".safetensors")}).hexdigest()
    return listed
