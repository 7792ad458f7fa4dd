"""The routes that engines answer. They are raw ASGI, since every request and token passes here."""

from typing import cast

from starlette.types import Receive, Scope, Send

from data_plane.apis.catalog import APIS
from data_plane.apis.translation.api import TranslatedApi
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.facade.cork import CORKED
from data_plane.facade.guard import Guard
from data_plane.facade.headers import request_id_of, steer
from data_plane.facade.incoming import headers_of, read_body
from data_plane.facade.refusals import error_response
from data_plane.facade.reply import Reply
from data_plane.facade.sink import HttpSink
from data_plane.facade.storing import StoringReply
from data_plane.facade.translator import Translator
from data_plane.runtime.large import off_loop_if_large


class InferenceRoutes:
    """The ASGI app of all the paths in APIS."""

    def __init__(
        self, inference: Inference, guard: Guard, max_body_bytes: int, agent_apis: str
    ) -> None:
        self._inference, self._guard, self._max_body_bytes = inference, guard, max_body_bytes
        self._translator = Translator(inference, agent_apis)
        self._open: set[HttpSink] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api, headers = APIS[scope["path"]], headers_of(scope)
        request_id = request_id_of(headers)
        id_headers = [(name, request_id) for name in api.id_headers]
        try:
            key = self._guard.client_with(headers)
            body = await read_body(headers, receive, self._max_body_bytes)
            if api.is_translated:
                translated = cast(TranslatedApi, api)
                request, writer = await self._translator.read(translated, body, headers, key)
            else:
                request = await off_loop_if_large(len(body), api.read, body, headers)
                request.wants_json, writer = True, api.writer(request)
            steer(request, headers)
        except Failure as failure:
            self._inference.refused(failure.reason)
            response = error_response(failure, scope)
            response.raw_headers += id_headers
            await response(scope, receive, send)
            return
        request.request_id = request_id.decode()
        request.typed_deltas = True
        if request.response_id:
            responses = self._inference.responses
            reply: Reply = StoringReply(send, scope.get(CORKED), writer, responses, key)
        else:
            reply = Reply(send, scope.get(CORKED))
        sink = HttpSink(api, writer, request.stream, reply, id_headers)
        handle = self._inference.start(request, key, sink)
        del request, body  # They may be large, and the answer long.
        self._open.add(sink)
        try:
            await reply.wait(receive, handle)
        finally:
            self._open.discard(sink)

    def keep_alive(self) -> None:
        """Show life on each stream that was quiet since the last call."""
        for sink in list(self._open):
            sink.keep_alive()

    def fail_all(self, failure: Failure) -> None:
        for sink in list(self._open):
            sink.fail(failure)
