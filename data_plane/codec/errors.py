"""Failures as HTTP clients see them: a status and a body, or an event in a stream."""

from typing import NamedTuple

import msgspec

from data_plane.codec.jsontext import Object, dump
from data_plane.transport.failure import Failure
from tokenplane.v1 import error_pb2 as error

JSON = "application/json"

_STATUS_OF = {
    error.REASON_INVALID_REQUEST: 400,
    error.REASON_CONTEXT_EXCEEDED: 400,
    error.REASON_UNSUPPORTED: 400,
    error.REASON_UNAUTHENTICATED: 401,
    error.REASON_UNKNOWN_MODEL: 404,
    error.REASON_NOT_FOUND: 404,
    error.REASON_TOO_LARGE: 413,
    error.REASON_OVER_LIMIT: 429,
    error.REASON_BUSY: 429,
    # OpenAI's SDK would retry a 5xx, and so undo an operator's cancellation.
    error.REASON_CANCELLED: 499,
    error.REASON_INTERNAL: 500,
    error.REASON_ENGINE_FAILED: 502,
    error.REASON_ENGINE_LOST: 502,
    error.REASON_CANNOT_RESUME: 502,
    error.REASON_UNAVAILABLE: 503,
    error.REASON_SHUTTING_DOWN: 503,
    error.REASON_TIMEOUT: 504,
}
# Where OpenAI has a code of its own, clients look for that one.
_OPENAI_CODE_OF = {
    error.REASON_CONTEXT_EXCEEDED: "context_length_exceeded",
    error.REASON_UNAUTHENTICATED: "invalid_api_key",
    error.REASON_UNKNOWN_MODEL: "model_not_found",
    error.REASON_OVER_LIMIT: "rate_limit_exceeded",
}
_TYPE_OF = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPE_OF = {404: "not_found_error", 413: "request_too_large"}


class HttpError(NamedTuple):
    status: int
    body: bytes
    content_type: str = JSON


def refusal(status: int, message: str) -> Failure:
    """A refusal of HTTP's own, such as 405, for which there is no reason in the protos."""
    return Failure(error.REASON_INVALID_REQUEST, message, http=error.HttpReply(status=status))


def status_of(failure: Failure) -> int:
    if failure.http is not None and 400 <= failure.http.status <= 599:
        return failure.http.status
    return _STATUS_OF.get(failure.reason, 500)


def http_error(failure: Failure, path: str = "") -> HttpError:
    """The engine's own reply if there is one, else an error in the shape of the API at `path`."""
    if failure.http is not None and failure.http.body:
        return HttpError(status_of(failure), failure.http.body, failure.http.content_type or JSON)
    return HttpError(status_of(failure), dump(_body(failure, path)))


def error_event(failure: Failure, path: str = "") -> bytes:
    """The server-sent event that ends a stream of the API at `path` with an error."""
    body = _body(failure, path)
    if own := _engines_error(failure):
        body["error"] = own
    if path == "/v1/responses":
        # That API's fields stand at the top. `error` stays, since it makes OpenAI's SDK raise.
        body = {key: body["error"].get(key) for key in ("code", "message", "param")} | body
    elif not _is_anthropic(path):
        return b"data: %b\n\n" % dump(body)
    return b"event: error\ndata: %b\n\n" % dump({"type": "error"} | body)


def _is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


def _body(failure: Failure, path: str) -> Object:
    status = status_of(failure)
    kind = _TYPE_OF.get(status, "invalid_request_error" if status < 500 else "server_error")
    if _is_anthropic(path):
        kind = _ANTHROPIC_TYPE_OF.get(status, kind if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}
    code = _OPENAI_CODE_OF.get(failure.reason, failure.label)
    param = failure.param or None
    return {"error": {"message": failure.message, "type": kind, "param": param, "code": code}}


def _engines_error(failure: Failure) -> Object | None:
    try:
        own = msgspec.json.decode(failure.http.body if failure.http else b"")["error"]
    except (LookupError, RecursionError, TypeError, ValueError, msgspec.DecodeError):
        return None
    return own if type(own) is dict else None
