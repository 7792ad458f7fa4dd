"""Proxies one HTTP request as one gRPC call."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import msgspec
from google.protobuf import message_factory
from google.protobuf.message import Message
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from data_plane.codec.limits import KEPT_COPIES
from data_plane.contract.failure import Failure
from data_plane.facade.bodies import count_items, read_body
from data_plane.facade.gateway.binding import Binding, metadata_of, timeout_of
from data_plane.facade.gateway.replies import error_of, headers_of, json_of
from data_plane.facade.headers import HeaderList, error_headers
from data_plane.facade.incoming import owner_of, unless_disconnected
from data_plane.runtime.budget import Budget, Charge
from data_plane.runtime.large import LARGE_BYTES, lane, off_loop
from data_plane.runtime.race import first_to_end, raise_after
from tokenplane.v1.error_pb2 import REASON_SHUTTING_DOWN, Reason

# Proto3 JSON is converted in Python, so larger messages go to a thread to keep streams flowing.
_INLINE_BYTES = 64 << 10
_UNBUFFERED = (b"x-accel-buffering", b"no")


@dataclass(frozen=True, slots=True)
class Backend:
    """How to reach one gRPC service, and who may call it."""

    channel: Callable[[], grpc.aio.Channel]
    max_body_bytes: int
    budget: Budget
    admit: Callable[[Scope], object]
    # The header names from --forward-header.
    forwarded: frozenset[str] = frozenset()
    # For InferenceService: counts the requests that the gateway itself rejects.
    refused: Callable[[Reason.ValueType], None] | None = None
    # For a service with endless streams: set at shutdown to end them.
    stopping: asyncio.Event | None = None


class Exchange(Response):
    """A response that also reads the request, so that it is the only listener for a disconnect."""

    def __init__(self, binding: Binding, backend: Backend) -> None:
        super().__init__()
        self._binding = binding
        self._backend = backend
        self._began = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        charge = Charge(self._backend.budget, owner_of(dict(scope["headers"])))
        try:
            await self._serve(scope, receive, send, charge)
        finally:
            charge.resize(0)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, charge: Charge) -> None:
        try:
            call = await self._start(scope, receive, charge)
        except Failure as refusal:
            if self._backend.refused and self._binding.has_body:
                self._backend.refused(refusal.reason)
            status, body = error_of(refusal)
            # A client waiting for "100 Continue" will not send its body, so close the connection.
            closing = [(b"connection", b"close")] if "expect" in Headers(scope=scope) else []
            await self._write(send, body, status, error_headers(status, refusal) + closing)
            return
        streams = self._binding.method.server_streaming
        relay = self._stream(call, send) if streams else self._unary(call, send)
        if streams and self._backend.stopping:
            stopped = Failure(REASON_SHUTTING_DOWN, "the facade is stopping")
            relay = first_to_end(relay, raise_after(self._backend.stopping.wait, stopped))
        try:
            await unless_disconnected(receive, relay)
        except (Failure, grpc.aio.AioRpcError) as error:
            status, body = error_of(error)
            failure = error if isinstance(error, Failure) else Failure.from_call(error)
            headers = error_headers(status, failure)
            await self._write(send, {"error": body} if streams else body, status, headers)
        finally:
            call.cancel()

    async def _start(self, scope: Scope, receive: Receive, charge: Charge) -> Any:
        binding, backend, request = self._binding, self._backend, Request(scope)
        backend.admit(scope)
        metadata, timeout = (
            metadata_of(request.headers, backend.forwarded),
            timeout_of(request.headers),
        )
        body = await read_body(dict(scope["headers"]), receive, backend.max_body_bytes, charge)
        with lane("REST gateway"):
            if len(body) > LARGE_BYTES:
                await count_items(body, charge)
            message = await _off_loop_if_large(
                len(body), lambda: binding.message(request.path_params, request.query_params, body)
            )
        charge.resize(min(charge.size, KEPT_COPIES * len(body)))
        method, channel = binding.method, backend.channel()
        # Use a client-streaming call. It is identical on the wire, but a unary call would keep the
        # request in memory until it ends.
        rpc: Any = (channel.stream_stream if method.server_streaming else channel.stream_unary)(
            f"/{method.containing_service.full_name}/{method.name}",
            None,
            message_factory.GetMessageClass(method.output_type).FromString,
        )
        return rpc(_once([message.SerializeToString()]), metadata=metadata, timeout=timeout)

    async def _unary(self, call: grpc.aio.StreamUnaryCall[Message, Message], send: Send) -> None:
        reply = await call
        body = await _off_loop_if_large(reply.ByteSize(), lambda: json_of(reply))
        await self._write(send, body, 200, headers_of(await call.initial_metadata()))

    async def _stream(self, call: grpc.aio.StreamStreamCall[Message, Message], send: Send) -> None:
        # Send the status line only with the first message, so that an error keeps its status.
        headers = headers_of(await call.initial_metadata())
        async for reply in call:
            await self._write(send, {"result": json_of(reply)}, 200, headers, more=True)
        await self._write(send, None, 200, headers)

    async def _write(
        self, send: Send, value: object, status: int, headers: HeaderList, more: bool = False
    ) -> None:
        """Send one line of JSON. The status and headers are used only on the first call."""
        line = b"" if value is None else msgspec.json.encode(value) + b"\n"
        if not self._began:
            self._began = True
            framing = _UNBUFFERED if more else (b"content-length", b"%d" % len(line))
            headers = [*headers, framing, (b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": line, "more_body": more})


async def _off_loop_if_large(size: int, convert: Callable[[], Any]) -> Any:
    return await off_loop(convert) if size > _INLINE_BYTES else convert()


def _once(holder: list[bytes]) -> Iterator[bytes]:
    yield holder.pop()
