"""One request to an engine and its reply, with HTTP errors converted to `Failure`."""

import math
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import NoReturn

from data_plane.contract.failure import Failure
from data_plane.sidecar.http.errors import ConnectFailed, ConnectTimeout, HttpError, NotHttp
from data_plane.sidecar.http.response import Response
from data_plane.sidecar.upstream.events import too_large
from data_plane.sidecar.upstream.replies import refusal
from tokenplane.v1 import error_pb2 as error

_ERROR_BYTES = 1 << 20


class Unreachable(Failure):
    """The connection to the engine could not be opened, so the request was not sent."""


class Exchange:
    """An async context manager that yields a 2xx reply, or raises Failure.

    Leaving it before the body has ended closes the connection, which aborts the engine's work.
    `on_lost` is called when the connection is refused or breaks.
    """

    __slots__ = ("_on_lost", "_reply", "_sending")

    def __init__(
        self, sending: Awaitable[Response], on_lost: Callable[[Failure], None] | None
    ) -> None:
        self._sending, self._on_lost = sending, on_lost

    async def __aenter__(self) -> Response:
        try:
            reply = self._reply = await self._sending
            if 200 <= reply.status < 300:
                return reply
            try:
                failure = refusal(reply.status, await read_body(reply, _ERROR_BYTES))
                failure.retry_after = _retry_after(reply.header("retry-after") or "")
                raise failure
            finally:
                reply.close()
        except HttpError as problem:
            self._fail(problem)

    async def __aexit__(self, _kind: object, problem: BaseException | None, _trace: object) -> None:
        self._reply.close()
        if isinstance(problem, HttpError):
            self._fail(problem)

    def _fail(self, problem: HttpError) -> NoReturn:
        if isinstance(problem, NotHttp):
            message = f"the engine's reply is not HTTP: {problem}"
            raise Failure(error.REASON_ENGINE_FAILED, message) from None
        failure = _lost(problem)
        if self._on_lost is not None:
            self._on_lost(failure)
        raise failure from None


async def read_body(reply: Response, limit: int) -> bytes:
    pieces, size = [], 0
    while piece := await reply.read_some():
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            raise too_large(limit)
    return b"".join(pieces)


def _retry_after(value: str) -> float:
    """Parse a Retry-After header, in seconds or as a date, into seconds. 0 if it is invalid."""
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0
    return seconds if 0 < seconds < math.inf else 0


def _lost(problem: HttpError) -> Failure:
    if isinstance(problem, ConnectFailed):
        return Unreachable(error.REASON_ENGINE_LOST, f"the engine cannot be reached: {problem}")
    if isinstance(problem, ConnectTimeout):
        return Failure(error.REASON_ENGINE_LOST, "the connection to the engine timed out")
    return Failure(error.REASON_ENGINE_LOST, "the connection to the engine broke")
