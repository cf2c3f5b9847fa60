"""One revision of a repository: fetch its files with resume and a checksum."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx2
import huggingface_hub
import tenacity
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, parse_ratelimit_headers

from tensorbit.artifacts import link
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.store import MAX_INDEX
from tensorbit.progress import Progress, printable
from tensorbit.provenance import ListedFile

T = TypeVar("T")
ATTEMPTS = 8  # in a row, without a byte gained
CHECKSUM_ATTEMPTS = 3
LONGEST_PAUSE = 600  # seconds
TIMEOUT = 60.0
ETAG = "[0-9a-f]{40}|[0-9a-f]{64}"
MOST_REASON = 400  # characters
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

    def with_retries(
        self, action: Callable[[], T], attempts: int = ATTEMPTS, bytes_received: Callable[[], int] = lambda: 0
    ) -> T:
        """Retry what may pass, and explain what will not. Messages hold no URL: those may be signed."""
        last_gain = 0  # the attempt in which bytes last arrived
        received = bytes_received()

        def failures(state: tenacity.RetryCallState) -> int:
            nonlocal last_gain, received
            if bytes_received() > received:
                last_gain = state.attempt_number
                received = bytes_received()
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
            f"Check the spelling; for a private or gated repository, set HF_TOKEN.{stated_reason(error)}"
        )

    def describe(self, file: str, attempts: int = ATTEMPTS) -> ListedFile:
        found = self.with_retries(
            lambda: huggingface_hub.get_hf_file_metadata(self.url(file), timeout=TIMEOUT), attempts
        )
        if found.size is None or found.etag is None or not re.fullmatch(ETAG, found.etag):
            raise TensorbitError(f"The Hub gives no size or checksum for {file} of {self.name}. Check HF_ENDPOINT.")
        return ListedFile(size=found.size, etag=found.etag, revision=found.commit_hash)

    def chunks(self, file: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The file's bytes from `start` up to `stop`."""
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if stop is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        elif start > 0:
            headers["Range"] = f"bytes={start}-"
        request = get_session().stream("GET", self.url(file), headers=headers, follow_redirects=True, timeout=TIMEOUT)
        with request as reply:
            hf_raise_for_status(reply)
            offset = start if reply.status_code == 206 else 0  # a server may ignore the range
            for chunk in reply.iter_bytes():
                end = None if stop is None else stop - offset
                yield chunk[max(0, start - offset) : end]
                offset += len(chunk)
                if stop is not None and offset >= stop:
                    return

    def read(self, file: str, stop: int | None = None) -> bytes:
        return self.with_retries(lambda: b"".join(self.chunks(file, 0, stop)))

    def cached(self, file: str) -> Path | None:
        """In the user's Hugging Face cache, unchecked."""
        with suppress(errors.HFValidationError):
            found = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision, repo_type=self.kind)
            return Path(found) if isinstance(found, str) else None
        return None

    def _sound_copy(self, file: str, listed: ListedFile) -> Path | None:
        """The cache keeps a file under its checksum, so another commit's may serve."""
        folder = repo_folder_name(repo_id=self.name, repo_type=self.kind)
        blob = Path(constants.HF_HUB_CACHE, folder, "blobs", listed.etag)
        for path in {self.cached(file) or blob, blob}:
            if is_whole(path, listed):
                return path.resolve()
        return None

    def read_small(self, file: str, listed: ListedFile) -> bytes:
        if copy := self._sound_copy(file, listed):
            return copy.read_bytes()
        for _ in range(CHECKSUM_ATTEMPTS):
            data = self.read(file)
            if _etag(io.BytesIO(data), listed.size, listed.etag_is_sha256) == listed.etag:
                return data
        raise self._corrupt(file)

    def header(self, file: str, size: int) -> io.BytesIO:
        """The start of a safetensors file, up to its first weight."""
        copy = self.cached(file)
        if copy and copy.stat().st_size == size:
            with copy.open("rb") as cached:
                start = cached.read(8)
                length = int.from_bytes(start, "little")
                return io.BytesIO(start + cached.read(min(length, MAX_INDEX)))
        length = int.from_bytes(self.read(file, 8), "little")
        if length > MAX_INDEX:  # its reader refuses it from the length alone
            length = 0
        return io.BytesIO(self.read(file, min(size, 8 + length)))

    def fetch_all(self, files: dict[str, ListedFile], folder: Path) -> None:
        """Several at once. Unlike an executor's, these threads do not hold up Ctrl-C."""
        with ThreadPool(AT_ONCE) as pool:
            pool.starmap(self.fetch, [(name, listed, folder / name) for name, listed in files.items()], 1)

    def _fetch_through_xet(self, file: str, listed: ListedFile, path: Path) -> None:
        """It lands in the user's cache, and does not resume in mid-file."""
        self.with_retries(
            lambda: huggingface_hub.hf_hub_download(self.name, file, revision=self.revision, repo_type=self.kind)
        )
        copy = self._sound_copy(file, listed)
        if copy is None:
            raise self._corrupt(file)
        link(copy, path)

    def fetch(self, file: str, listed: ListedFile, path: Path) -> None:
        """Bring a file to `path`, going on from whatever an earlier run left."""
        if is_whole(path, listed):
            return
        if copy := self._sound_copy(file, listed):
            link(copy, path)
        elif listed.size > LARGEST_PLAIN:
            self._fetch_through_xet(file, listed, path)
        else:
            self._download(file, listed, path)

    def _download(self, file: str, listed: ListedFile, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.download")
        path.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(CHECKSUM_ATTEMPTS):
            with unfinished.open("ab") as out:
                progress = Progress(f"download {file}", listed.size, out.tell())
                self.with_retries(partial(self._append, file, listed.size, out, progress), bytes_received=out.tell)
                os.fsync(out.fileno())
            if is_whole(unfinished, listed):
                unfinished.replace(path)
                return
            say(f"{file} arrived with a wrong checksum; fetching it again.")
            unfinished.unlink()
        raise self._corrupt(file)

    def _append(self, file: str, size: int, out: IO[bytes], progress: Progress) -> None:
        if out.tell() >= size:
            return
        for chunk in self.chunks(file, out.tell()):
            progress.advance(out.write(chunk))
            out.flush()
        if out.tell() < size:
            raise httpx2.ReadError("the reply ended early")

    def _corrupt(self, file: str) -> TensorbitError:
        return TensorbitError(f"{file} of {self.name} keeps arriving with a wrong checksum. Check any proxy or mirror.")


def stated_reason(error: Exception) -> str:
    """The Hub's own words, to end a message with. Addresses, which may be signed, and tokens are left out."""
    text = (error.server_message or "") if isinstance(error, errors.HfHubHTTPError) else str(error)
    words = [word for word in text.split() if not re.search(r"://|hf_\w{8}", word)]
    return f" The Hub says: {printable(' '.join(words)[:MOST_REASON])}" if words else ""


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
    retry_after = error.response.headers.get("Retry-After", "")
    rate_limit = parse_ratelimit_headers(error.response.headers)
    if retry_after.isdigit():
        seconds = int(retry_after)
    elif rate_limit and error.response.status_code == 429:
        seconds = rate_limit.reset_in_seconds
    else:
        return 0
    if seconds > 5:
        say(f"The Hub asks for a pause of {seconds} s.")
    return min(seconds, LONGEST_PAUSE) + 0.01


def _etag(file: Any, size: int, in_lfs: bool) -> str:
    """An LFS file's etag is its sha256. A small file's is its git object id."""
    checksum = hashlib.sha256() if in_lfs else hashlib.sha1(b"blob %d\0" % size)
    return hashlib.file_digest(file, lambda: checksum).hexdigest()


def is_whole(path: Path, listed: ListedFile) -> bool:
    if not path.is_file() or path.stat().st_size != listed.size:
        return False
    with path.open("rb") as file:
        return _etag(file, listed.size, listed.etag_is_sha256) == listed.etag


def describe_copy(path: Path, revision: str) -> ListedFile:
    """What `Repository.describe` would say of a file in the cache, whose blob is named for its checksum."""
    size = path.stat().st_size
    etag = path.readlink().name if path.is_symlink() else ""  # that blob may link on, to one named by Xet's hash
    if not re.fullmatch(ETAG, etag):  # a cache without links
        with path.open("rb") as file:
            etag = _etag(file, size, in_lfs=path.suffix == ".safetensors")
    return ListedFile(size=size, etag=etag, revision=revision)
