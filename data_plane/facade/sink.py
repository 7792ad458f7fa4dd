"""The sink that turns an answer into an HTTP response."""

import asyncio
import logging
import time

from data_plane.apis.api import Api, Errors, Writer
from data_plane.apis.event_template import EventTemplate
from data_plane.contract.deltas import is_opening
from data_plane.contract.failure import Failure, failure_of
from data_plane.facade.cork import Corked
from data_plane.facade.headers import (
    HeaderList,
    error_headers,
    header_safe,
    origin_headers,
    relayed_header,
)
from data_plane.facade.reply import Reply
from tokenplane.v1.error_pb2 import REASON_CANCELLED, REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.step_pb2 import End

log = logging.getLogger("tokenplane.facade")

# Output in flight still arrives after a pause. This limit is far above that amount.
MAX_UNSENT_BYTES = 32 << 20
_NO_KIND = -1
_EVENTS = "text/event-stream"
# The keep-alive interval for Responses and Messages, whose clients can have short idle timeouts.
AGENT_KEEP_ALIVE_SECONDS = 2.0
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise an nginx proxy would buffer the tokens.
)


class HttpSink:
    """Receives one request's answer and writes it with the API's `Writer`.

    A unary response is sent all at once. A stream's status line is sent when an engine accepts the
    request. If the engine is silent or the request waits for KV memory, the status line goes out
    with the first keep-alive instead, without the engine headers. A request that waits for a free
    engine may still be rejected with an error status, so it gets keep-alives only on Responses and
    Messages, where a coding agent would otherwise time out.
    """

    __slots__ = (
        "_api",
        "_connection",
        "_ended",
        "_errors",
        "_has_token",
        "_headers",
        "_is_open",
        "_opening",
        "_origin",
        "_outputs",
        "_quiet_sweeps",
        "_reply",
        "_silent_since",
        "_streaming",
        "_template",
        "_template_kind",
        "_wants_stream",
        "_writer",
    )

    def __init__(
        self,
        api: Api,
        errors: Errors,
        writer: Writer,
        wants_stream: bool,
        reply: Reply,
        headers: HeaderList,
    ) -> None:
        self._api, self._reply, self._headers = api, reply, headers
        self._errors, self._writer = errors, writer
        self._wants_stream = wants_stream
        self._origin: Origin | None = None
        self._outputs: list[Output] = []
        self._streaming = self._has_token = self._ended = self._is_open = False
        self._quiet_sweeps = 0
        # None while the request is queued for an engine.
        self._silent_since: float | None = time.monotonic()
        self._opening: asyncio.TimerHandle | None = None
        # Fast path: deltas of this kind go from the template straight to the connection.
        self._template_kind = _NO_KIND
        self._template: EventTemplate
        self._connection: Corked

    def queued(self, is_queued: bool) -> None:
        if self._api.is_translated:
            return
        self._silent_since = None if is_queued else time.monotonic()
        self.stop_timer()

    def stop_timer(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
            self._opening = None

    def accepted(self, origin: Origin) -> None:
        if self._ended:
            return
        self._headers += origin_headers(origin)
        # An engine may answer a relayed streaming request with a unary response.
        if not (self._wants_stream and _EVENTS in (origin.content_type or _EVENTS)):
            self._origin = origin
            return
        self._streaming = True
        self._open(_status_of(origin))
        if events := self._writer.begin(origin):
            self._reply.write(events)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if kind == self._template_kind and text:
            self._quiet_sweeps = 0
            if self._connection.write_chunk(self._template.fill(text, timestamp)):
                return
        if not self._streaming:
            return
        try:
            self._send(self._writer.delta(text, kind, timestamp), is_token=True)
        except Exception as problem:
            self.fail(_unreadable(problem))
        template, connection = self._writer.template(kind), self._reply.connection
        if self._streaming and template is not None and connection is not None:
            self._template_kind, self._template, self._connection = kind, template, connection

    def output(self, output: Output) -> None:
        if self._streaming:
            try:
                self._send(self._writer.output(output), self._has_token or not is_opening(output))
            except Exception as problem:
                self.fail(_unreadable(problem))
        elif not self._ended:
            self._outputs.append(output)

    def end(self, end: End) -> None:
        if (failure := failure_of(end)) is not None:
            self.fail(failure)
        if self._ended:
            return
        try:
            if self._streaming:
                self._reply.end(self._writer.ending(end))
            else:
                self._send_whole(end)
        except Exception as problem:
            self.fail(_unreadable(problem))
        self._ended, self._streaming, self._template_kind = True, False, _NO_KIND

    def fail(self, failure: Failure) -> None:
        """End the response with an error."""
        if self._ended:
            return
        failure = self._writer.reworded(failure)
        self._ended, self._streaming, self._template_kind = True, False, _NO_KIND
        self._reply.cancel_request()
        if events := self._writer.in_place_of(failure):
            self._open(200)
            self._reply.end(events)
        elif self._is_open:
            self._reply.end(self._writer.failed(failure) or self._errors.error_event(failure))
        else:
            status, body, content_type = self._errors.error_reply(failure)
            headers = self._headers + error_headers(status, failure)
            self._reply.whole(status, headers, header_safe(content_type), body)

    def keep_alive(self, interval: float, period: float) -> None:
        """Send a keep-alive if the stream has idled for `interval`. Called every `period`."""
        since = self._silent_since
        if self._wants_stream and not (self._is_open or self._opening) and since is not None:
            delay = since + interval - time.monotonic()
            self._opening = asyncio.get_running_loop().call_later(delay, self._open_unanswered)
        if not self._is_open or self._ended:
            return
        if self._api.is_translated:
            interval = min(interval, AGENT_KEEP_ALIVE_SECONDS)
        self._quiet_sweeps += 1
        if self._quiet_sweeps % int(interval / period) == 0 and not self._reply.unsent:
            self._template_kind = _NO_KIND
            self._reply.write(self._writer.keep_alive(self._quiet_sweeps * period))

    def _open_unanswered(self) -> None:
        if not (self._is_open or self._ended or self._origin is not None):
            self._open(200)
            self._reply.write(self._writer.keep_alive(0))

    def _open(self, status: int) -> None:
        if not self._is_open:
            self._is_open = True
            self._reply.begin(status, [*self._headers, *_STREAM_HEADERS])

    def _send(self, events: bytes, is_token: bool) -> None:
        reply, self._template_kind = self._reply, _NO_KIND
        if reply.unsent > MAX_UNSENT_BYTES:
            self.fail(Failure(REASON_CANCELLED, "the client fell too far behind the answer"))
        elif events:
            self._quiet_sweeps = 0
            reply.write(events)
            # Flush the first token immediately, to minimize TTFT.
            if is_token and not self._has_token:
                self._has_token = True
                reply.flush()

    def _send_whole(self, end: End) -> None:
        origin, outputs, self._outputs = self._origin or Origin(), self._outputs, []
        body, content_type, relayed = self._writer.whole(origin, outputs, end)
        if self._is_open:
            raise Failure(REASON_ENGINE_FAILED, "expected a stream, but got a unary response")
        for header in relayed:
            self._headers.append(relayed_header(*header))
        self._reply.whole(_status_of(origin), self._headers, header_safe(content_type), body)


def _status_of(origin: Origin) -> int:
    return origin.http_status if 200 <= origin.http_status <= 599 else 200


def _unreadable(problem: Exception) -> Failure:
    """Convert a writer's exception to a Failure. A sink must not raise into the shared reader."""
    if not isinstance(problem, Failure):
        log.error("cannot write an engine's output as JSON", exc_info=problem)
    elif problem.reason == REASON_ENGINE_FAILED:  # The writer has already named the cause.
        return problem
    return Failure(REASON_ENGINE_FAILED, f"the engine's output is malformed: {problem}")
