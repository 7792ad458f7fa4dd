"""The sink that turns an answer into an HTTP reply."""

import logging
from collections.abc import Callable

from data_plane.codec.answers import Chunks, plain_answer
from data_plane.codec.errors import error_event, http_error
from data_plane.codec.requests import Kind
from data_plane.facade.headers import (
    HeaderList,
    error_headers,
    header_safe,
    origin_headers,
    relayed_headers,
)
from data_plane.facade.reply import Reply
from data_plane.transport.failure import Failure, failure_of
from data_plane.transport.requests import generation_of
from tokenplane.v1.error_pb2 import REASON_CANCELLED, REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

log = logging.getLogger("tokenplane.facade")

# What was under way when a call was paused still arrives. This is far more than that.
MAX_UNSENT_BYTES = 32 << 20
_JSON = b"application/json"
_EVENTS = "text/event-stream"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx in front would hold tokens back.
)


class HttpSink:
    """Takes one request's answer. `kind` is None for a relayed request.

    A stream's status line goes out when the engine accepts; a plain answer's only with its body.
    """

    __slots__ = (
        "_as_base64",
        "_chunks",
        "_ended",
        "_flush",
        "_headers",
        "_include_usage",
        "_kind",
        "_origin",
        "_outputs",
        "_path",
        "_quiet",
        "_reply",
        "_streaming",
        "_wants_stream",
    )

    def __init__(
        self,
        path: str,
        kind: Kind | None,
        request: Request,
        reply: Reply,
        headers: HeaderList,
        flush: Callable[[], None] | None = None,
    ) -> None:
        self._path, self._kind, self._reply, self._headers = path, kind, reply, headers
        self._flush = flush
        self._wants_stream = request.stream
        self._include_usage = request.stream and generation_of(request).stream_options.include_usage
        self._as_base64 = kind == "embedding" and request.embedding.encoding_format == "base64"
        self._origin: Origin | None = None
        self._chunks: Chunks | None = None
        self._outputs: list[Output] = []
        self._streaming = self._quiet = self._ended = False

    def accepted(self, origin: Origin) -> None:
        if self._ended:
            return
        self._headers += origin_headers(origin)
        # An engine may answer a relayed request in one piece, though a stream was asked for.
        if not (self._wants_stream and _EVENTS in (origin.content_type or _EVENTS)):
            self._origin = origin
            return
        self._streaming = True
        if self._kind is not None:
            self._chunks = Chunks(self._kind, origin.model, self._include_usage)
        self._reply.begin(_status_of(origin), [*self._headers, *_STREAM_HEADERS])

    def text(self, text: str, token_id: int) -> None:
        if self._chunks is not None:
            self._send(self._chunks.text(text))

    def output(self, output: Output) -> None:
        if self._ended:
            return
        if not self._streaming:
            self._outputs.append(output)
            return
        try:
            self._send(self._chunks.output(output) if self._chunks else output.raw)
        except Exception as problem:
            self.fail(_unreadable(problem))

    def end(self, end: End) -> None:
        if (failure := failure_of(end)) is not None:
            self.fail(failure)
        if self._ended:
            return
        try:
            if self._streaming:
                self._reply.write(self._chunks.ending(end) if self._chunks else b"", more=False)
            else:
                self._send_plain(end)
        except Exception as problem:
            self.fail(_unreadable(problem))
        self._ended, self._chunks = True, None

    def fail(self, failure: Failure) -> None:
        """End the reply with an error."""
        if self._ended:
            return
        self._ended, self._chunks = True, None
        self._reply.cancel_call()
        if self._streaming:
            self._reply.write(error_event(failure, self._path), more=False)
        else:
            status, body, content_type = http_error(failure, self._path)
            headers = self._headers + error_headers(status)
            self._reply.whole(status, headers, header_safe(content_type), body)

    def keep_alive(self) -> None:
        """Send a comment if nothing went out since the last call."""
        if self._quiet and self._streaming and not self._ended and not self._reply.unsent:
            self._reply.write(b": keep-alive\n\n")
        self._quiet = True

    def _send(self, events: bytes) -> None:
        if self._reply.unsent > MAX_UNSENT_BYTES:
            self.fail(Failure(REASON_CANCELLED, "the client fell too far behind the answer"))
        elif events:
            self._quiet = False
            self._reply.write(events)
            if self._flush is not None:  # The first token does not wait for the rest of its step.
                self._flush()
                self._flush = None

    def _send_plain(self, end: End) -> None:
        origin, outputs = self._origin or Origin(), self._outputs
        self._outputs = []
        if self._kind is None:
            content_type = header_safe(origin.content_type) or _JSON
            body = b"".join(output.raw for output in outputs)
            self._headers += [header for output in outputs for header in relayed_headers(output)]
        else:
            content_type = _JSON
            output = outputs[-1] if outputs else Output()
            body = plain_answer(self._kind, output, end, origin.model, self._as_base64)
        self._reply.whole(_status_of(origin), self._headers, content_type, body)


def _status_of(origin: Origin) -> int:
    return origin.http_status if 200 <= origin.http_status <= 599 else 200


def _unreadable(problem: Exception) -> Failure:
    """A sink must not raise: it is called by the reader that all requests share."""
    if not isinstance(problem, Failure):
        log.error("cannot write an engine's output as JSON", exc_info=problem)
    return Failure(REASON_ENGINE_FAILED, f"the engine's output is malformed: {problem}")
