"""ASGI helpers for reading a request's headers and detecting a client disconnect."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.types import Receive, Scope

from data_plane.access.keys import credential_of
from data_plane.contract.failure import Failure
from data_plane.contract.steering import PRIORITIES
from tokenplane.v1.error_pb2 import REASON_CANCELLED

Headers = dict[bytes, bytes]
Result = TypeVar("Result")


def headers_of(scope: Scope) -> Headers:
    return dict(scope["headers"])


def header(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode(errors="replace")


def secret_of(scope: Scope) -> str:
    return secret_in(headers_of(scope))


def secret_in(headers: Headers) -> str:
    return credential_of(header(headers, b"authorization"), header(headers, b"x-api-key"))


def owner_of(headers: Headers) -> tuple[str, int | None]:
    """Return the memory budget's owner for a request: its credential and priority."""
    return secret_in(headers), PRIORITIES.get(header(headers, b"x-priority").lower())


async def disconnected(receive: Receive) -> None:
    """Wait for a disconnect or for the response to complete. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Return the result of `work`. If the client disconnects, cancel it and raise Failure."""
    interruption, watchers = asyncio.timeout(None), list[asyncio.Task[None]]()

    async def watch() -> None:
        await disconnected(receive)
        interruption.reschedule(0)

    # Most work never suspends, and so needs no task that watches the client.
    starting = asyncio.get_running_loop().call_soon(
        lambda: watchers.append(asyncio.create_task(watch()))
    )
    try:
        async with interruption:
            return await work
    except TimeoutError:
        if not interruption.expired():
            raise
    finally:
        starting.cancel()
        for watcher in watchers:
            watcher.cancel()
    raise client_left()


def client_left() -> Failure:
    return Failure(REASON_CANCELLED, "the client disconnected")
