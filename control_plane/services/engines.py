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
from data_plane.wire.stream import Stream, exchange
from data_plane.wire.version import check_hello
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachRequest


class EngineService:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane

    async def attach(self, context: Context) -> None:
        link = await self._open(context)
        if why := await self._serve(link, context):
            if link.replaced:
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, why.message)
            raise why

    @asynccontextmanager
    async def open_stream(self) -> AsyncIterator[Stream]:
        """Connect an in-process engine. Raises Failure if the engine must not reconnect."""
        ours, theirs = Pipe.pair()

        async def serve() -> None:
            try:
                link = await self._open(ours)
                why = await self._serve(link, ours)
                if why and (link.replaced or why.reason == error.REASON_INVALID_REQUEST):
                    raise why
            finally:
                ours.close()

        task = asyncio.create_task(serve())
        try:
            yield theirs
        finally:
            theirs.close()
            await task

    async def _open(self, stream: Stream) -> Link:
        try:
            async with asyncio.timeout(max(self._plane.settings.heartbeat_timeout, 10)):
                first = await stream.read()
        except TimeoutError:
            raise Failure(error.REASON_TIMEOUT, "the engine sent no hello frame in time") from None
        frame = AttachRequest.FromString(first if isinstance(first, bytes) else b"")
        check_hello(frame.hello)
        return self._plane.attach(frame)

    async def _serve(self, link: Link, stream: Stream) -> Failure | None:
        """Exchange frames until the link ends. Returns the reason if the control plane ended it."""
        try:
            await exchange(stream, link.outbox, link.receive)
            return link.ending
        finally:
            link.close(Failure(error.REASON_ENGINE_LOST, "its link ended"))
