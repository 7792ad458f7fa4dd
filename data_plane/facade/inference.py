"""The routes that engines answer. They are raw ASGI, since every request and token passes here."""

import asyncio

from starlette.types import Receive, Scope, Send

from data_plane.apis.catalog import APIS
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.facade.cork import CORKED
from data_plane.facade.guard import Guard
from data_plane.facade.headers import request_id_of, steer
from data_plane.facade.incoming import headers_of, read_body
from data_plane.facade.refusals import error_response
from data_plane.facade.reply import Reply
from data_plane.facade.sink import HttpSink

# A larger body is decoded in a thread, so that running streams get their turns meanwhile.
_LARGE_BODY = 256 << 10


class InferenceRoutes:
    """The ASGI app of all the paths in APIS."""

    def __init__(self, inference: Inference, guard: Guard, max_body_bytes: int) -> None:
        self._inference, self._guard, self._max_body_bytes = inference, guard, max_body_bytes
        self._open: set[HttpSink] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api, headers = APIS[scope["path"]], headers_of(scope)
        request_id = request_id_of(headers)
        id_header = (b"x-request-id", request_id)
        try:
            key = self._guard.client_with(headers)
            body = await read_body(headers, receive, self._max_body_bytes)
            if len(body) > _LARGE_BODY:
                request = await asyncio.to_thread(api.read, body, headers)
            else:
                request = api.read(body, headers)
            steer(request, headers)
        except Failure as failure:
            self._inference.refused(failure.reason)
            response = error_response(failure, scope)
            response.raw_headers.append(id_header)
            await response(scope, receive, send)
            return
        request.request_id = request_id.decode()
        request.wants_json = request.typed_deltas = True
        reply = Reply(send, scope.get(CORKED))
        sink = HttpSink(api, request, reply, [id_header])
        handle = self._inference.start(request, key, sink)
        del request, body  # They may be large, and the answer long.
        self._open.add(sink)
        try:
            await reply.wait(receive, handle)
        finally:
            self._open.discard(sink)

    def keep_alive(self) -> None:
        """Send a comment on each stream that was quiet since the last call."""
        for sink in list(self._open):
            sink.keep_alive()

    def fail_all(self, failure: Failure) -> None:
        for sink in list(self._open):
            sink.fail(failure)
