"""Answers a batch's lines by calling the inference routes in this process, without a socket.

A line therefore gets exactly the checks, the translation and the reply of an HTTP request.
"""

import asyncio
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from data_plane.apis.errors import openai_error
from data_plane.codec.jsontext import dump, split_object
from data_plane.contract.batches import LineReply
from data_plane.contract.failure import Failure
from data_plane.runtime.large import off_loop_if_large
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.batch_pb2 import BatchUsage

_RESPONSES = "/v1/responses"
# The fields that form each API's prompt, in the order in which an engine reads them.
_PROMPT_KEYS = {
    "/v1/chat/completions": ("cache_salt", "tools", "messages"),
    "/v1/completions": ("cache_salt", "prompt"),
    "/v1/embeddings": (),
    _RESPONSES: ("cache_salt", "tools", "previous_response_id", "instructions", "input"),
}
# A line has one whole reply, so these mean nothing.
_DROPPED_KEYS = ("stream", "stream_options", "background")
_REASON_OF_STATUS = {429: error.REASON_OVER_LIMIT, 503: error.REASON_UNAVAILABLE}
_REASON_OF_CODE = {
    "model_not_found": error.REASON_UNKNOWN_MODEL,
    "engine_lost": error.REASON_ENGINE_LOST,
    "cannot_resume": error.REASON_CANNOT_RESUME,
}


class BatchEndpoints:
    names = tuple(_PROMPT_KEYS)

    def __init__(self, routes: ASGIApp) -> None:
        self._routes = routes

    def prompt_of(self, endpoint: str, body: bytes) -> tuple[str, bytes]:
        try:
            fields = split_object(body)
            model = msgspec.json.decode(fields.get("model", b'""'), type=str)
        except (msgspec.DecodeError, UnicodeError):  # The line will get this error when it runs.
            return "", b""
        return model, b"".join(fields.get(key, b"") for key in _PROMPT_KEYS[endpoint])

    async def answer(self, endpoint: str, body: bytes, api_key: str, request_id: str) -> LineReply:
        body = await off_loop_if_large(len(body), _as_unary, endpoint, body)
        headers = {
            "host": "localhost",
            "content-length": str(len(body)),
            "authorization": f"Bearer {api_key}",
            "x-request-id": request_id,
            "x-priority": "background",
        }
        scope = {
            "type": "http",
            "method": "POST",
            "path": endpoint,
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
        exchange = _Exchange(body)
        del body
        await self._routes(scope, exchange.receive, exchange.send)
        return await off_loop_if_large(len(exchange.reply), exchange.line_reply)


def _as_unary(endpoint: str, body: bytes) -> bytes:
    try:
        fields = {key: x for key, x in split_object(body).items() if key not in _DROPPED_KEYS}
    except (msgspec.DecodeError, UnicodeError):
        return body
    if endpoint == _RESPONSES:  # A batch must not evict the responses that conversations build on.
        fields.setdefault("store", msgspec.Raw(b"false"))
    return dump(fields)


class _Summary(msgspec.Struct):
    """The small parts of a reply. Engines wrote them, so any JSON may be there."""

    usage: Any = None
    error: Any = None


class _Exchange:
    """The server's side of one ASGI call."""

    def __init__(self, body: bytes) -> None:
        self._unread = [body]
        self._status, self._retry_after, self.reply = 0, 0.0, b""
        self._ended = asyncio.Event()

    async def receive(self) -> Message:
        if self._unread:
            return {"type": "http.request", "body": self._unread.pop()}
        await self._ended.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._retry_after = float(dict(message["headers"]).get(b"retry-after", 0))
            return
        self.reply += message.get("body", b"")
        if not message.get("more_body"):
            self._ended.set()

    def line_reply(self) -> LineReply:
        status, body = self._status, self.reply
        try:
            summary = msgspec.json.decode(body.decode(), type=_Summary)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            status = 502 if status < 400 else status
            why = (
                f"the engine's reply is not a JSON object: {body[:200].decode(errors='replace')!r}"
            )
            summary = _Summary(error=openai_error(Failure(error.REASON_ENGINE_FAILED, why)))
            body = dump({"error": summary.error})
        # In valid JSON, a line break can only be whitespace.
        body = body.replace(b"\n", b" ").replace(b"\r", b" ")
        if status < 400:
            return LineReply(status, body, _usage_of(summary.usage))
        details = summary.error if isinstance(summary.error, dict) else {}
        reason = _REASON_OF_STATUS.get(status) or _REASON_OF_CODE.get(
            str(details.get("code")), error.REASON_ENGINE_FAILED
        )
        message = str(details.get("message") or f"status {status}")
        failure = Failure(reason, message, retry_after=self._retry_after)
        return LineReply(status, body, BatchUsage(), failure)


def _usage_of(usage: object) -> BatchUsage:
    def count(*paths: str) -> int:
        for path in paths:
            value = usage
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, int) and 0 <= value < 1 << 32:
                return int(value)
        return 0

    return BatchUsage(
        input_tokens=count("prompt_tokens", "input_tokens"),
        cached_tokens=count(
            "prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens"
        ),
        output_tokens=count("completion_tokens", "output_tokens"),
        reasoning_tokens=count(
            "completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens"
        ),
    )
