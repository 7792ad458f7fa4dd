"""Applies a request's routing headers, and builds the response headers."""

import contextlib
import functools
import math
import random
from urllib.parse import quote

from data_plane.contract.failure import Failure
from data_plane.contract.limits import limit_headers
from data_plane.contract.steering import STEERING
from data_plane.facade.incoming import Headers, header
from tokenplane.v1.limits_pb2 import RateLimits
from tokenplane.v1.output_pb2 import Origin
from tokenplane.v1.request_pb2 import Request

HeaderList = list[tuple[bytes, bytes]]

MAX_VALUE_CHARACTERS = 256
# The SDKs ignore a longer Retry-After and would retry almost immediately.
_MAX_SDK_RETRY_AFTER = 60
_STEERING = {name.encode(): steering for name, steering in STEERING.items()}
# Codex's and Claude Code's session ids, shared by their sub-agents. OpenCode sends x-session-id.
_AGENT_SESSIONS = (b"session-id", b"x-claude-code-session-id")
# The timeouts that the OpenAI and Anthropic SDKs send, in seconds: Python's, then TypeScript's.
_SDK_TIMEOUTS = (b"x-stainless-read-timeout", b"x-stainless-timeout")
_MAX_SDK_TIMEOUT = 1e9
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


def header_safe(text: str) -> bytes:
    """Make untrusted text a safe header value: truncated, and percent-encoded beyond ASCII."""
    text = text[:MAX_VALUE_CHARACTERS].strip()
    return (text if text.isascii() and text.isprintable() else quote(text, _PRINTABLE)).encode()


_name_safe = functools.lru_cache(maxsize=4096)(header_safe)


def request_id_of(headers: Headers) -> bytes:
    if b"x-request-id" in headers and (given := header_safe(header(headers, b"x-request-id"))):
        return given
    return b"%032x" % random.getrandbits(128)


def is_anthropics(headers: Headers) -> bool:
    """Whether the client uses Anthropic's API, for routes that both APIs have."""
    return b"anthropic-version" in headers


def steer(request: Request, headers: Headers) -> None:
    """Apply the routing headers to the request. Raises Failure for an invalid value."""
    for name in _AGENT_SESSIONS:
        if headers.get(name):
            request.session = header(headers, name)
    # OpenCode resends an image in every turn, so a text-only model's refusal would end its session.
    if headers.get(b"user-agent", b"").startswith(b"opencode/"):
        request.omit_unsupported_images = True
    if not request.stream:
        _apply_sdk_timeout(request, headers)
    for name in _STEERING.keys() & headers.keys():
        _STEERING[name].apply(request, header(headers, name))


def _apply_sdk_timeout(request: Request, headers: Headers) -> None:
    """Take an SDK's timeout as the deadline of a unary request.

    The timeout limits the wait for the next bytes, so it says nothing about a stream's length. A
    value that is no number, such as "NOT_GIVEN", is ignored. A second is added because TypeScript
    rounds down, and so that the client's own timeout always comes first.
    """
    for name in _SDK_TIMEOUTS:
        if name in headers:
            with contextlib.suppress(ValueError):
                if 0 < (seconds := float(header(headers, name))) <= _MAX_SDK_TIMEOUT:
                    request.timeout.FromMilliseconds(int((seconds + 1) * 1000))
                    return


def origin_headers(origin: Origin) -> HeaderList:
    headers = [
        (b"x-tokenplane-engine", _name_safe(origin.engine)),
        (b"x-tokenplane-model", _name_safe(origin.model)),
    ]
    if origin.weights_version:
        headers.append((b"x-tokenplane-weights-version", _name_safe(origin.weights_version)))
    if origin.HasField("limits"):
        headers += _limit_headers(origin.limits)
    return headers


def _limit_headers(limits: RateLimits) -> HeaderList:
    return [(name.encode(), value.encode()) for name, value in limit_headers(limits)]


def relayed_header(name: str, value: str) -> tuple[bytes, bytes]:
    """Encode an engine's response header. It describes the body, so it is not truncated."""
    return name.encode(), quote(value.strip(), _PRINTABLE).encode()


def error_headers(status: int, failure: Failure) -> HeaderList:
    # An engine's error body is passed through, so a browser must not sniff it as HTML.
    headers = [(b"x-content-type-options", b"nosniff")]
    if status in (429, 503):
        headers.append((b"retry-after", b"%d" % max(math.ceil(failure.retry_after), 1)))
        if failure.limits is not None:
            headers += _limit_headers(failure.limits)
            if failure.retry_after > _MAX_SDK_RETRY_AFTER:
                headers.append((b"x-should-retry", b"false"))
    elif status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return headers
