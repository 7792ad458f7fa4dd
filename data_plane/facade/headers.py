"""The headers that steer a request, and those that a reply carries."""

import random
from urllib.parse import quote

from data_plane.codec.relay import BINARY_HEADERS
from data_plane.facade.incoming import Headers, header
from data_plane.transport.access import PRIORITIES
from data_plane.transport.failure import Failure
from data_plane.transport.requests import RANK_HEADER, rank_from
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request

HeaderList = list[tuple[bytes, bytes]]

MAX_VALUE_CHARACTERS = 256
_MAX_TRACE_CHARACTERS = 512
_MAX_TIMEOUT = 1e9
_RANK = RANK_HEADER.encode()
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


def header_safe(text: str) -> bytes:
    """Anyone's text as a header's value: cut short, with all but printable ASCII %-encoded."""
    text = text[:MAX_VALUE_CHARACTERS].strip()
    return (text if text.isascii() and text.isprintable() else quote(text, _PRINTABLE)).encode()


def request_id_of(headers: Headers) -> bytes:
    if b"x-request-id" in headers and (given := header_safe(header(headers, b"x-request-id"))):
        return given
    return b"%032x" % random.getrandbits(128)


def steer(request: Request, headers: Headers) -> None:
    """Copy into the request what its headers ask. Raises Failure for a bad value."""
    if b"x-session-id" in headers:
        request.session = header(headers, b"x-session-id")
    if b"traceparent" in headers:
        request.traceparent = header(headers, b"traceparent")[:_MAX_TRACE_CHARACTERS]
        request.tracestate = header(headers, b"tracestate")[:_MAX_TRACE_CHARACTERS]
    if b"x-priority" in headers:
        priority = PRIORITIES.get(header(headers, b"x-priority").lower())
        if priority is None:
            raise Failure.invalid("x-priority must be low, normal or high", "x-priority")
        request.priority = priority
    if _RANK in headers:
        request.rank = rank_from(header(headers, _RANK))
    if (timeout := headers.get(b"x-request-timeout")) is not None:
        request.timeout.FromNanoseconds(max(1, int(_seconds(timeout) * 1e9)))


def origin_headers(origin: Origin) -> HeaderList:
    headers = [(b"x-tokenplane-engine", header_safe(origin.engine))]
    if origin.weights_version:
        headers.append((b"x-tokenplane-weights-version", header_safe(origin.weights_version)))
    return headers


def relayed_headers(output: Output) -> HeaderList:
    """Those of an engine's headers that may reach a client. They are not cut short."""
    given = output.http_headers
    return [
        (name.encode(), quote(given[name].strip(), _PRINTABLE).encode())
        for name in BINARY_HEADERS
        if name in given
    ]


def error_headers(status: int) -> HeaderList:
    # An engine's error body is passed on, and a browser must not guess that it is a page.
    headers = [(b"x-content-type-options", b"nosniff")]
    if status in (429, 503):
        headers.append((b"retry-after", b"1"))
    elif status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return headers


def _seconds(value: bytes) -> float:
    try:
        if 0 < (seconds := float(value)) <= _MAX_TIMEOUT:
            return seconds
    except ValueError:
        pass
    raise Failure.invalid("x-request-timeout must be seconds, above 0", "x-request-timeout")
