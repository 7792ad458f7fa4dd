"""The interfaces that the facade uses for every HTTP API: `Api`, `Writer` and `Errors`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data_plane.apis.errors import HttpError, openai_error, status_of, upstream_error
from data_plane.apis.event_template import EventTemplate
from data_plane.codec.checkpoints import Body, Layout
from data_plane.codec.jsontext import JSON, Object, dump
from data_plane.contract.failure import Failure
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.response_pb2 import StoredResponse
from tokenplane.v1.step_pb2 import End

# A request's headers, with lowercase names.
Headers = Mapping[bytes, bytes]


class WholeReply(NamedTuple):
    body: bytes
    content_type: str = JSON
    headers: Sequence[tuple[str, str]] = ()


class Writer(ABC):
    """Serializes one answer: with `whole` if unary, otherwise with `begin`, events and `ending`.

    A writer must not retain the request, which may be large. It may raise for a malformed output.
    """

    __slots__ = ()

    def keep_alive(self, silent_seconds: float) -> bytes:
        """Return the bytes that keep an idle stream from timing out. May precede `begin`."""
        return b": keep-alive\n\n"

    @abstractmethod
    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply: ...

    def begin(self, origin: Origin) -> bytes:
        """Return the stream's first events. Called once an engine has accepted the request."""
        return b""

    def delta(self, text: str, kind: int, timestamp: float) -> bytes:
        """Return the events for a delta, if any."""
        return b""

    def template(self, kind: int) -> EventTemplate | None:
        """Return a template that can replace `delta` for non-empty text until the next `output`."""
        return None

    def output(self, output: Output) -> bytes:
        """Return the events for an output that is not a delta."""
        return b""

    def ending(self, end: End) -> bytes:
        """Return the final events of a successful stream."""
        return b""

    def reworded(self, failure: Failure) -> Failure:
        """Return the failure as it should be reported to this request's client."""
        return failure

    def in_place_of(self, failure: Failure) -> bytes:
        """Return events that replace an error and end the stream with status 200, or b""."""
        return b""

    def failed(self, failure: Failure) -> bytes:
        """Return the final events of a failed stream, or b"" to use the API's error event."""
        return b""

    def record(self) -> StoredResponse | None:
        """Return the response to store, if any. Called after the last bytes were produced."""
        return None


class Errors:
    """Serializes errors in OpenAI's format. An API with another format overrides this."""

    def error_reply(self, failure: Failure) -> HttpError:
        """Return the HTTP error response, preferring the engine's own body."""
        if (own := failure.http) is not None and own.body:
            return HttpError(status_of(failure), own.body, own.content_type or JSON)
        return HttpError(status_of(failure), dump(self.error_body(failure)))

    def error_event(self, failure: Failure) -> bytes:
        """Return the error event that ends a stream."""
        body = self.error_body(failure)
        body["error"] = upstream_error(failure) or body["error"]
        return self.frame_error(body)

    def error_body(self, failure: Failure) -> Object:
        return {"error": openai_error(failure)}

    def frame_error(self, body: Object) -> bytes:
        return event_of(body)


class Api(Errors, ABC):
    path: str
    # Whether this is a `TranslatedApi`.
    is_translated = False
    #: Set if a request has a conversation, which can be read from a checkpoint.
    layout: Layout | None = None
    # The response headers that carry the request id.
    id_headers: Sequence[bytes] = (b"x-request-id",)
    #: For the OpenAPI page.
    tag = "OpenAI"
    summary: str

    @abstractmethod
    def example(self, question: str) -> Object:
        """Return an example request body that asks `question`."""

    @abstractmethod
    def read(self, body: bytes, headers: Headers) -> Request:
        """Parse a request. Raises a Failure naming the field if no engine would accept it."""

    def read_from_checkpoint(self, body: Body, headers: Headers) -> Request:
        """Like `read`, without parsing the part of a conversation that was read before."""
        return self.read(body.whole, headers)

    def errors_for(self, headers: Headers) -> Errors:
        """Return the error serializer for the client that sent these headers."""
        return self

    def is_form(self, headers: Headers) -> bool:
        """Whether the body is a multipart form that this API accepts, rather than JSON."""
        return False

    @abstractmethod
    def writer(self, request: Request) -> Writer: ...

    @abstractmethod
    def schema(self) -> Object:
        """Return the JSON Schema of the request fields that the facade reads."""


def event_of(value: Object, name: bytes = b"") -> bytes:
    """Encode a server-sent event."""
    data = b"data: %b\n\n" % dump(value)
    return b"event: %b\n%b" % (name, data) if name else data
