"""The routes that engines answer. They are raw ASGI, since every request and token passes here."""

import asyncio
from collections.abc import Mapping
from types import MappingProxyType

from starlette.types import Receive, Scope, Send

from data_plane.codec.relay import RELAY_PATHS, decode_relay, is_binary
from data_plane.codec.requests import Kind, decode_request
from data_plane.facade.cork import FLUSH
from data_plane.facade.guard import Guard
from data_plane.facade.headers import request_id_of, steer
from data_plane.facade.incoming import Headers, headers_of, read_body
from data_plane.facade.refusals import error_response
from data_plane.facade.reply import Reply
from data_plane.facade.sink import HttpSink
from data_plane.transport.failure import Failure
from data_plane.transport.seam import Inference
from tokenplane.v1.request_pb2 import Request

# The kind of request at each path. A relayed one has none.
KINDS: Mapping[str, Kind | None] = MappingProxyType(
    {
        "/v1/chat/completions": "chat",
        "/v1/completions": "completion",
        "/v1/embeddings": "embedding",
        **dict.fromkeys(RELAY_PATHS),
    }
)
# A larger body is decoded in a thread, so that running streams get their turns meanwhile.
_LARGE_BODY = 256 << 10


class InferenceRoutes:
    """The ASGI app of all the paths in KINDS."""

    def __init__(self, inference: Inference, guard: Guard, max_body_bytes: int) -> None:
        self._inference, self._guard, self._max_body_bytes = inference, guard, max_body_bytes
        self._open: set[HttpSink] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], headers_of(scope)
        request_id = request_id_of(headers)
        id_header = (b"x-request-id", request_id)
        try:
            key = self._guard.client(scope)
            request = await self._read(scope, receive, headers)
        except Failure as failure:
            self._inference.refused(failure.reason)
            response = error_response(failure, scope)
            response.raw_headers.append(id_header)
            await response(scope, receive, send)
            return
        request.request_id, request.wants_json = request_id.decode(), True
        reply = Reply(send)
        kind = None if request.HasField("relay") else KINDS[path]
        sink = HttpSink(path, kind, request, reply, [id_header], scope.get(FLUSH))
        call = self._inference.start(request, key, sink)
        del request  # It may be large, and the answer long.
        self._open.add(sink)
        try:
            await reply.wait(receive, call)
        finally:
            self._open.discard(sink)

    def keep_alive(self) -> None:
        """Send a comment on each stream that was quiet since the last call."""
        for sink in list(self._open):
            sink.keep_alive()

    def fail_all(self, failure: Failure) -> None:
        for sink in list(self._open):
            sink.fail(failure)

    async def _read(self, scope: Scope, receive: Receive, headers: Headers) -> Request:
        body = await read_body(scope, receive, self._max_body_bytes)
        if len(body) > _LARGE_BODY:
            return await asyncio.to_thread(_decode, scope["path"], body, headers)
        return _decode(scope["path"], body, headers)


def _decode(path: str, body: bytes, headers: Headers) -> Request:
    request = decode_request(kind, body) if (kind := KINDS[path]) else None
    if request is None or (kind == "embedding" and is_binary(request.embedding.encoding_format)):
        texts = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
        request = decode_relay(path, body, texts)
    steer(request, headers)
    return request
