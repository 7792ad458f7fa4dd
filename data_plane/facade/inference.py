"""The inference routes. They are raw ASGI, since every request and token passes through them."""

import time
from typing import cast

from starlette.types import Receive, Scope, Send

from data_plane.access.callers import ANONYMOUS
from data_plane.apis.api import Api, Writer
from data_plane.apis.catalog import APIS
from data_plane.apis.translation.api import TranslatedApi
from data_plane.codec.checkpoints import Body, Checkpoints
from data_plane.codec.limits import KEPT_COPIES, item_bytes
from data_plane.contract.failure import Failure
from data_plane.contract.forwarding import forwarded_names
from data_plane.contract.inference import Inference, RequestHandle
from data_plane.facade.bodies import count_items, read_body
from data_plane.facade.cork import CORKED
from data_plane.facade.guard import Guard
from data_plane.facade.headers import request_id_of, steer
from data_plane.facade.incoming import Headers, header, headers_of, owner_of, unless_disconnected
from data_plane.facade.refusals import error_response
from data_plane.facade.reply import Reply
from data_plane.facade.settings import FacadeSettings
from data_plane.facade.sink import HttpSink
from data_plane.facade.storing import StoringReply
from data_plane.facade.summarizer import Summarizer
from data_plane.facade.translator import Translator
from data_plane.runtime.budget import Budget, Charge
from data_plane.runtime.large import LARGE_BYTES, lane, off_loop_if_large
from tokenplane.v1.request_pb2 import Request

# Checkpoints may take this share of --max-buffered-bytes, in addition to it.
_CHECKPOINT_SHARE = 0.25


class InferenceRoutes:
    """The ASGI app for all paths in APIS."""

    def __init__(
        self,
        inference: Inference,
        guard: Guard,
        max_body_bytes: int,
        settings: FacadeSettings,
        budget: Budget,
        checkpoint_share: float = _CHECKPOINT_SHARE,
    ) -> None:
        self._inference, self._guard, self._max_body_bytes = inference, guard, max_body_bytes
        self._budget, self._comment_interval = budget, settings.sse_comment_interval
        self._forwarded = [name.encode() for name in forwarded_names(settings.forward_header)]
        self._translator = Translator(inference, guard.access, settings.agent_apis)
        self._checkpoints = Checkpoints(int(checkpoint_share * budget.limit))
        self._open: set[HttpSink] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api, headers = APIS[scope["path"]], headers_of(scope)
        request_id = request_id_of(headers)
        reply_headers = [(name, request_id) for name in api.id_headers]
        charge = Charge(self._budget, owner_of(headers))
        try:
            try:
                key = self._guard.client_with(scope, headers)
                request, writer, is_summary = await self._read(
                    api, scope, headers, receive, key, charge
                )
            except Failure as failure:
                self._inference.refused(failure.reason)
                response = error_response(failure, scope)
                response.raw_headers += reply_headers
                charge.resize(0)
                await response(scope, receive, send)
                return
            request.request_id = request_id.decode()
            request.typed_deltas = True
            if request.ignored_fields:
                ignored = ", ".join(request.ignored_fields).encode()
                reply_headers.append((b"x-tokenplane-ignored", ignored))
            if request.response_id:
                responses = self._inference.responses
                reply: Reply = StoringReply(send, scope.get(CORKED), writer, responses, key)
            else:
                reply = Reply(send, scope.get(CORKED))
            errors = api.errors_for(headers)
            sink = HttpSink(api, errors, writer, request.stream, reply, reply_headers)
            if is_summary:
                handle: RequestHandle = Summarizer(self._inference, request, key, sink)
            else:
                handle = self._inference.start(request, key, sink)
            del request  # Do not retain a large request for the whole answer.
            self._open.add(sink)
            try:
                await reply.wait(receive, handle)
            finally:
                self._open.discard(sink)
                sink.stop_timer()
        finally:
            charge.resize(0)

    async def _read(
        self, api: Api, scope: Scope, headers: Headers, receive: Receive, key: str, charge: Charge
    ) -> tuple[Request, Writer, bool]:
        """Return the fields of a `Translation`, whether or not the API is translated."""
        whole = await read_body(headers, receive, self._max_body_bytes, charge)
        client = self._client_of(scope, key)
        # A translation decrypts reasoning, so its checkpoints also depend on the encryption keys.
        keys = self._guard.access.cipher(key).scope if api.is_translated else None
        body = self._checkpoints.find(whole, api.layout, (client, keys))
        if body.unread <= LARGE_BYTES and not api.is_translated:
            return await self._parse(api, headers, body, key, charge)
        # Even a small body can refer to a long stored conversation, or hold a slow attachment.
        with lane(client):
            return await unless_disconnected(receive, self._parse(api, headers, body, key, charge))

    def _client_of(self, scope: Scope, key: str) -> str:
        """Identify a client by its team, or by its address if there are no API keys."""
        if (caller := self._guard.access.client(key)) is not ANONYMOUS:
            return f"team {caller.owner}"
        return f"address {scope['client'][0] if scope.get('client') else ''}"

    async def _parse(
        self, api: Api, headers: Headers, body: Body, key: str, charge: Charge
    ) -> tuple[Request, Writer, bool]:
        if body.unread > LARGE_BYTES and not api.is_form(headers):
            await count_items(body.whole, charge)
        size, is_summary = len(body.whole), False
        if api.is_translated:
            translated = cast(TranslatedApi, api)
            (request, writer, is_summary), size = await self._translator.read(
                translated, body, headers, key, charge
            )
        else:
            request = await off_loop_if_large(body.unread, api.read_from_checkpoint, body, headers)
            request.wants_json, writer = True, api.writer(request)
        self._checkpoints.keep(body)
        charge.resize(KEPT_COPIES * size + item_bytes(request))
        steer(request, headers)
        for name in self._forwarded:
            if name in headers:
                request.forwarded_headers[name.decode()] = header(headers, name)
        return request, writer, is_summary

    def sweep(self, period: float) -> None:
        """Send keep-alives and expire checkpoints. Called every `period` seconds."""
        for sink in list(self._open):
            sink.keep_alive(self._comment_interval, period)
        self._checkpoints.expire(time.monotonic())

    def fail_all(self, failure: Failure) -> None:
        for sink in list(self._open):
            sink.fail(failure)
