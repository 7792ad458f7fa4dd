"""One HTTP request, carried out as one gRPC call."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
import msgspec
from google.protobuf import message_factory
from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from data_plane.facade.gateway.binding import Binding, metadata_of, timeout_of
from data_plane.facade.gateway.replies import ERROR_HEADERS, error_of, headers_of, json_of
from data_plane.transport.failure import Failure
from tokenplane.v1.error_pb2 import REASON_SHUTTING_DOWN, REASON_TOO_LARGE

# Proto3 JSON is converted in Python. Above this size that would hold up running streams.
_INLINE_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class Backend:
    """How the RPCs of one service are reached, and who may call them."""

    channel: Callable[[], grpc.aio.Channel]
    max_body_bytes: int
    admit: Callable[[Scope], object]
    # For a service whose streams never end by themselves: ends them.
    stopping: asyncio.Event | None = None


class Exchange(Response):
    """A response that reads the request itself, so that it alone listens for the disconnect."""

    def __init__(self, binding: Binding, backend: Backend) -> None:
        super().__init__()
        self._binding = binding
        self._backend = backend
        self._began = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._backend.admit(scope)
            call = await self._start(Request(scope, receive))
            relay = self._stream if self._binding.method.server_streaming else self._unary
            try:
                await self._unless_interrupted(relay(call, send), receive)
            finally:
                call.cancel()
        except ClientDisconnect:
            return
        except (Failure, grpc.aio.AioRpcError) as error:
            await self._fail(error, send)

    async def _start(self, request: Request) -> Any:
        metadata, timeout = metadata_of(request.headers), timeout_of(request.headers)
        body = await self._read(request)
        body = body if self._binding.has_body else b""
        bind = functools.partial(
            self._binding.message, request.path_params, request.query_params, body
        )
        message = await _off_loop_if_large(len(body), bind)
        method, channel = self._binding.method, self._backend.channel()
        rpc: Any = (channel.unary_stream if method.server_streaming else channel.unary_unary)(
            f"/{method.containing_service.full_name}/{method.name}",
            type(message).SerializeToString,
            message_factory.GetMessageClass(method.output_type).FromString,
        )
        return rpc(message, metadata=metadata, timeout=timeout)

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > self._backend.max_body_bytes:
                limit = self._backend.max_body_bytes
                raise Failure(REASON_TOO_LARGE, f"the body is over {limit} bytes")
        return bytes(body)

    async def _unless_interrupted(self, relay: Awaitable[None], receive: Receive) -> None:
        """Relay until the call ends, the client leaves, or an endless stream must stop."""
        relaying, leaving = asyncio.ensure_future(relay), asyncio.ensure_future(receive())
        tasks: list[asyncio.Future[Any]] = [relaying, leaving]
        if self._backend.stopping and self._binding.method.server_streaming:
            tasks.append(asyncio.ensure_future(self._backend.stopping.wait()))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if relaying.done():
            relaying.result()
        elif not leaving.done():
            raise Failure(REASON_SHUTTING_DOWN, "the facade is stopping; call again")

    async def _unary(self, call: grpc.aio.UnaryUnaryCall[Message, Message], send: Send) -> None:
        reply = await call
        body = await _off_loop_if_large(reply.ByteSize(), lambda: json_of(reply))
        await self._write(send, body, 200, headers_of(await call.initial_metadata()))

    async def _stream(self, call: grpc.aio.UnaryStreamCall[Message, Message], send: Send) -> None:
        # The status line waits for the first message, so that a refusal keeps its status.
        headers = headers_of(await call.initial_metadata())
        async for reply in call:
            await self._write(send, {"result": json_of(reply)}, 200, headers, more=True)
        await self._write(send, None, 200, headers)

    async def _fail(self, error: Failure | grpc.aio.AioRpcError, send: Send) -> None:
        status, body = error_of(error)
        # grpc-gateway wraps the errors that come out of a stream, but not its own refusals.
        streamed = self._binding.method.server_streaming and not isinstance(error, Failure)
        body = {"error": body} if streamed or self._began else body
        await self._write(send, body, status, ERROR_HEADERS.get(status, {}))

    async def _write(
        self, send: Send, value: object, status: int, headers: dict[str, str], more: bool = False
    ) -> None:
        """Send a line of JSON. The status and headers count only the first time."""
        line = b"" if value is None else msgspec.json.encode(value) + b"\n"
        if not self._began:
            self._began = True
            framing = {"x-accel-buffering": "no"} if more else {"content-length": str(len(line))}
            headers = headers | framing | {"content-type": "application/json"}
            raw = [(name.encode(), text.encode()) for name, text in headers.items()]
            await send({"type": "http.response.start", "status": status, "headers": raw})
        await send({"type": "http.response.body", "body": line, "more_body": more})


async def _off_loop_if_large(size: int, convert: Callable[[], Any]) -> Any:
    return await asyncio.to_thread(convert) if size > _INLINE_BYTES else convert()
