"""What the facade asks of an HTTP API."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data_plane.apis.errors import HttpError, engines_error, openai_error, status_of
from data_plane.apis.event_template import EventTemplate
from data_plane.codec.jsontext import JSON, Object, dump
from data_plane.contract.failure import Failure
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.response_pb2 import StoredResponse
from tokenplane.v1.step_pb2 import End

#: A request's headers, with their names in lower case.
Headers = Mapping[bytes, bytes]


class WholeReply(NamedTuple):
    body: bytes
    content_type: str = JSON
    headers: Sequence[tuple[str, str]] = ()


class Writer(ABC):
    """Writes one answer: either with `whole`, or with `begin`, any events, and `ending`.

    It must not keep the request, which may be large. It may raise if an output is malformed.
    """

    __slots__ = ()

    def keep_alive(self, silent_seconds: float) -> bytes:
        """What to send on an idle stream, so that nothing times it out. It may precede `begin`."""
        return b": keep-alive\n\n"

    @abstractmethod
    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply: ...

    def begin(self, origin: Origin) -> bytes:
        """The events with which a stream begins, when an engine has accepted it."""
        return b""

    def delta(self, text: str, kind: int, timestamp: float) -> bytes:
        """The events of a delta, which may be none."""
        return b""

    def template(self, kind: int) -> EventTemplate | None:
        """One that writes what `delta` would, for any text but "", until the next `output`."""
        return None

    def output(self, output: Output) -> bytes:
        """The events of any other output."""
        return b""

    def ending(self, end: End) -> bytes:
        """The last events of an answer that went well."""
        return b""

    def reworded(self, failure: Failure) -> Failure:
        """A failure as this request's client is to hear of it."""
        return failure

    def in_place_of(self, failure: Failure) -> bytes:
        """The events that end a stream with status 200, if its client is not to see the error."""
        return b""

    def failed(self, failure: Failure) -> bytes:
        """The last events of a stream that went wrong, if they are not just the API's error."""
        return b""

    def record(self) -> StoredResponse | None:
        """What is to be stored of an answer whose last bytes have been written."""
        return None


class Errors:
    """Errors in OpenAI's shape, which a route has unless its API has another."""

    def error_reply(self, failure: Failure) -> HttpError:
        """The engine's own reply, if there is one."""
        if (own := failure.http) is not None and own.body:
            return HttpError(status_of(failure), own.body, own.content_type or JSON)
        return HttpError(status_of(failure), dump(self.error_body(failure)))

    def error_event(self, failure: Failure) -> bytes:
        """The event that ends a stream."""
        body = self.error_body(failure)
        body["error"] = engines_error(failure) or body["error"]
        return self.frame_error(body)

    def error_body(self, failure: Failure) -> Object:
        return {"error": openai_error(failure)}

    def frame_error(self, body: Object) -> bytes:
        return event_of(body)


class Api(Errors, ABC):
    path: str
    #: Whether it is a `TranslatedApi`.
    is_translated = False
    #: The headers of a reply that have the request's id.
    id_headers: Sequence[bytes] = (b"x-request-id",)
    #: For the OpenAPI page.
    tag = "OpenAI"
    summary: str

    @abstractmethod
    def example(self, question: str) -> Object:
        """A body that asks this."""

    @abstractmethod
    def read(self, body: bytes, headers: Headers) -> Request:
        """Raises Failure, with the field named, for a body that no engine would accept."""

    def errors_for(self, headers: Headers) -> Errors:
        """The object that writes errors for the client that sent these headers."""
        return self

    def is_form(self, headers: Headers) -> bool:
        """Whether the body is a multipart form that this API takes, and not JSON."""
        return False

    @abstractmethod
    def writer(self, request: Request) -> Writer: ...

    @abstractmethod
    def schema(self) -> Object:
        """The JSON Schema of a body, as far as the facade reads it."""


def event_of(value: Object, name: bytes = b"") -> bytes:
    """A server-sent event."""
    data = b"data: %b\n\n" % dump(value)
    return b"event: %b\n%b" % (name, data) if name else data
