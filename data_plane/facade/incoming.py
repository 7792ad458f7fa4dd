"""Reading a request from ASGI: its headers, its body, and its client's leaving."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.types import Receive, Scope

from data_plane.access.keys import shown_secret
from data_plane.contract.failure import Failure
from data_plane.runtime.race import first_to_end, raise_after
from tokenplane.v1.error_pb2 import REASON_CANCELLED, REASON_TOO_LARGE

Headers = dict[bytes, bytes]
Result = TypeVar("Result")


def headers_of(scope: Scope) -> Headers:
    return dict(scope["headers"])


def header(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode(errors="replace")


def secret_of(scope: Scope) -> str:
    return secret_in(headers_of(scope))


def secret_in(headers: Headers) -> str:
    return shown_secret(header(headers, b"authorization"), header(headers, b"x-api-key"))


async def read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    """Raises Failure as soon as the body is known to be over the limit, or if the client leaves."""
    length = headers.get(b"content-length", b"")
    if length.isdigit() and int(length) > limit:
        raise _too_large(limit)
    pieces, size = [], 0
    while (message := await receive())["type"] == "http.request":
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(pieces)
    raise _client_left()


async def disconnected(receive: Receive) -> None:
    """Wait until the client leaves or the reply is complete. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """The result of `work`. If the client leaves first, cancels it and raises Failure."""
    return await first_to_end(work, raise_after(lambda: disconnected(receive), _client_left()))


def _too_large(limit: int) -> Failure:
    return Failure(REASON_TOO_LARGE, f"the body is over the limit of {limit} bytes")


def _client_left() -> Failure:
    return Failure(REASON_CANCELLED, "the client left")
