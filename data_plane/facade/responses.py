"""Routes for stored responses. An id that the router does not have is looked up on the engines."""

import asyncio
import contextlib
import time

from fastapi import APIRouter, HTTPException, Request, Response

from data_plane.apis.errors import refusal
from data_plane.apis.responses.api import CANCEL_PATH, STORED_PATH
from data_plane.apis.responses.writer import bare_response
from data_plane.codec.jsontext import JSON, dump, load_field
from data_plane.contract.failure import Failure, failure_of
from data_plane.contract.inference import Inference
from data_plane.contract.responses import no_such_response
from data_plane.facade.guard import Guard
from data_plane.facade.incoming import unless_disconnected
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1 import request_pb2
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.response_pb2 import StoredResponse
from tokenplane.v1.step_pb2 import End

# After a cancellation, poll until the facade that served the stream has stored the partial
# response.
_STORING_WAITS = (0, 0.02, 0.1, 0.5)


def response_routes(inference: Inference, guard: Guard) -> APIRouter:
    router, responses = APIRouter(tags=["Agents"]), inference.responses

    async def relay(request: Request, key: str, path: str, id: str) -> Response:
        call = request_pb2.RelayRequest(path=path, method=request.method, state_key=id)
        reply = _Relayed()
        handle = inference.start(request_pb2.Request(relay=call), key, reply)
        try:
            await unless_disconnected(request.receive, reply.ended.wait())
        finally:
            handle.cancel()
        if (failure := reply.failure) is None:
            return Response(reply.body, media_type=JSON)
        lacks_route = failure.reason == error.REASON_UNSUPPORTED
        raise no_such_response(id) if lacks_route and failure.http is None else failure

    async def look_up(request: Request, key: str, path: str, id: str) -> StoredResponse | Response:
        """Return the router's response, or else relay the request and return an engine's reply."""
        try:
            found = await responses.get(key, id)
        except Failure:  # The store cannot be read, so 404 could be wrong.
            with contextlib.suppress(Failure):
                return await relay(request, key, path, id)
            raise
        return found or await relay(request, key, path, id)

    @router.get("/v1/responses", include_in_schema=False)
    async def refuse_websocket(request: Request) -> None:
        """Codex falls back to HTTP at once on 426. After any other status it keeps trying."""
        if "sec-websocket-key" in request.headers:
            raise refusal(426, "WebSocket is not supported; use POST /v1/responses")
        raise HTTPException(405, headers={"allow": "POST"})

    @router.get(STORED_PATH)
    async def get_response(request: Request, id: str) -> Response:
        """A stored response, or the status of one that is still running."""
        key = guard.client(request.scope)
        if request.query_params.get("stream", "").lower() == "true":
            raise Failure.invalid("a stored response cannot be streamed again", "stream")
        found = await look_up(request, key, STORED_PATH, id)
        return found if isinstance(found, Response) else _reply_of(found, "in_progress")

    @router.delete(STORED_PATH)
    async def delete_response(request: Request, id: str) -> Response:
        """Delete a stored response. Responses that were built on it remain intact."""
        key = guard.client(request.scope)
        if await responses.delete(key, id):
            return Response(
                dump({"id": id, "object": "response", "deleted": True}), media_type=JSON
            )
        if await responses.get(key, id) is not None:
            raise Failure.invalid("the response is still running; cancel it first")
        return await relay(request, key, STORED_PATH, id)

    @router.post(CANCEL_PATH)
    async def cancel_response(request: Request, id: str) -> Response:
        """Cancel a response that is still running."""
        key = guard.client(request.scope)
        if isinstance(found := await look_up(request, key, CANCEL_PATH, id), Response):
            return found
        if not found.response_json:
            await responses.cancel(key, id)
        for seconds in _STORING_WAITS:
            if not found.response_json:
                await asyncio.sleep(seconds)
                found = await responses.get(key, id) or found
        status = load_field(found.response_json or "{}", "response").get("status", "cancelled")
        if status != "cancelled":
            raise Failure.invalid(f"the response is {status}, and cannot be cancelled any more")
        return _reply_of(found, "cancelled")

    return router


def _reply_of(found: StoredResponse, status: str) -> Response:
    """Return the stored JSON, or a stub with `status` if it has not been stored yet."""
    bare = bare_response(found.id, found.model, int(time.time() - found.age), status)
    return Response(found.response_json or dump(bare), media_type=JSON)


class _Relayed:
    """A sink that collects an engine's unary response."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.body = b""
        self.failure: Failure | None = None

    def queued(self, is_queued: bool) -> None: ...

    def accepted(self, origin: Origin) -> None: ...

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None: ...

    def output(self, output: Output) -> None:
        self.body += output.raw

    def end(self, end: End) -> None:
        self.failure = failure_of(end)
        self.ended.set()
