"""EngineService: serves an engine's link over a gRPC stream or an in-process pipe."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from control_plane.fleet.link import Link
from control_plane.plane import ControlPlane
from control_plane.services.handlers import Context
from data_plane.contract.failure import Failure
from data_plane.wire.pipe import Pipe
from data_plane.wire.stream import exchange
from data_plane.wire.version import check_hello
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachRequest


class EngineService:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane

    async def attach(self, context: Context) -> None:
        try:
            async with asyncio.timeout(max(self._plane.settings.heartbeat_timeout, 10)):
                first = await context.read()
        except TimeoutError:
            raise Failure(error.REASON_TIMEOUT, "the engine sent no hello frame in time") from None
        link = self._open(AttachRequest.FromString(first if isinstance(first, bytes) else b""))
        try:
            await exchange(context, link.outbox, link.receive)
        finally:
            why = _close(link)
        if why:
            if link.replaced:
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, why.message)
            raise why

    @asynccontextmanager
    async def open_stream(self) -> AsyncIterator[Pipe]:
        """Connect an in-process engine. Raises Failure if the engine must not reconnect."""
        link: Link | None = None

        def attach(first: AttachRequest) -> Link:
            nonlocal link
            link = self._open(first)
            return link

        try:
            yield Pipe(attach)
        finally:
            why = link and _close(link)
        if link and why and (link.replaced or why.reason == error.REASON_INVALID_REQUEST):
            raise why

    def _open(self, first: AttachRequest) -> Link:
        check_hello(first.hello)
        return self._plane.attach(first)


def _close(link: Link) -> Failure | None:
    """Close a link whose stream has ended. Returns the reason if the control plane ended it."""
    why = link.ending
    link.close(Failure(error.REASON_ENGINE_LOST, "its link ended"))
    return why
