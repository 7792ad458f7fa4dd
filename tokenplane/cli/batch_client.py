"""The HTTP client of the `batch` commands. It needs only what any API user has: a URL and a key."""

import contextlib
import http.client
import itertools
import secrets
import shutil
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from typing import IO, Any, BinaryIO
from urllib.parse import quote

import msgspec

from data_plane.contract.failure import StartupError
from data_plane.runtime.options import UsageError
from tokenplane.cli.agent_configs import KEY_VARIABLE

_TIMEOUT_SECONDS = 120


class Unreachable(StartupError):
    """The router cannot answer now, but may later."""


class NotFound(StartupError):
    """The router has no such file or batch."""


class Counts(msgspec.Struct):
    total: int
    completed: int
    failed: int


class Usage(msgspec.Struct):
    output_tokens: int


class Message(msgspec.Struct):
    message: str


class Errors(msgspec.Struct):
    data: list[Message]


class Batch(msgspec.Struct):
    id: str
    status: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    request_counts: Counts
    usage: Usage
    errors: Errors | None
    waiting_for: str | None

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    @property
    def result_file_ids(self) -> list[str]:
        return list(filter(None, (self.output_file_id, self.error_file_id)))

    @property
    def ended_lines(self) -> int:
        return self.request_counts.completed + self.request_counts.failed


class _File(msgspec.Struct):
    id: str


class _Refusal(msgspec.Struct):
    error: Message


class BatchClient:
    def __init__(self, url: str, key: str) -> None:
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} must be printable ASCII")
        self.url, self._key = url, key

    def upload(self, name: str, file: BinaryIO, size: int) -> str:
        """Stream the rest of `file`, and return the new file's id."""
        boundary = secrets.token_hex(16)
        head = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
            f'--{boundary}\r\nContent-Disposition: form-data; name="file"; '
            f'filename="{quote(name, errors="replace")}"\r\n\r\n'
        ).encode()
        tail = f"\r\n--{boundary}--\r\n".encode()
        headers = {
            "Content-Type": f"multipart/form-data; boundary={boundary}",
            "Content-Length": str(len(head) + size + len(tail)),
        }
        pieces = itertools.chain([head], iter(lambda: file.read(1 << 20), b""), [tail])
        with self._call("POST", "files", pieces, headers) as reply:
            return msgspec.json.decode(reply.read(), type=_File).id

    def check_exists(self, file_id: str) -> None:
        with self._call("GET", f"files/{quote(file_id, safe='')}"):
            pass

    def download(self, id: str, into: IO[bytes]) -> None:
        with self._call("GET", f"files/{quote(id, safe='')}/content") as reply:
            shutil.copyfileobj(reply, into)
            if reply.length:
                raise http.client.HTTPException("the download broke off")

    def delete(self, id: str) -> None:
        with self._call("DELETE", f"files/{quote(id, safe='')}"):
            pass

    def create(self, file_id: str, endpoint: str, window: str) -> Batch:
        fields = {"input_file_id": file_id, "endpoint": endpoint, "completion_window": window}
        return self._batch("POST", "batches", msgspec.json.encode(fields))

    def get(self, id: str) -> Batch:
        return self._batch("GET", f"batches/{quote(id, safe='')}")

    def cancel(self, id: str) -> Batch:
        return self._batch("POST", f"batches/{quote(id, safe='')}/cancel")

    def _batch(self, method: str, path: str, body: bytes | None = None) -> Batch:
        with self._call(method, path, body, {"Content-Type": "application/json"}) as reply:
            return msgspec.json.decode(reply.read(), type=Batch)

    @contextlib.contextmanager
    def _call(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
    ) -> Iterator[Any]:
        request = urllib.request.Request(
            f"{self.url}/v1/{path}", body, headers or {}, method=method
        )
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                yield reply
        except urllib.error.HTTPError as refused:
            raise self._error_of(refused) from None
        except (
            urllib.error.URLError,
            ConnectionError,
            TimeoutError,
            http.client.HTTPException,
            msgspec.DecodeError,
        ) as problem:
            cause = getattr(problem, "reason", problem)
            raise Unreachable(f"no answer from {self.url} (--url): {cause}") from None

    def _error_of(self, refused: urllib.error.HTTPError) -> StartupError:
        if refused.code == 401:
            return UsageError(f"{self.url} needs a valid API key; set {KEY_VARIABLE} to it")
        try:
            message = msgspec.json.decode(refused.read(1 << 16), type=_Refusal).error.message
        except (OSError, msgspec.DecodeError):
            message = f"{self.url} answered with {refused}"
        if refused.code == 404:
            return NotFound(message)
        is_passing = refused.code == 429 or refused.code >= 500
        return Unreachable(message) if is_passing else StartupError(message)
