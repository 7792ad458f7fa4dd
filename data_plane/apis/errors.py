"""Maps failures to HTTP statuses and to OpenAI's error objects."""

from typing import NamedTuple

import msgspec

from data_plane.codec.jsontext import JSON, Object
from data_plane.contract.failure import Failure
from tokenplane.v1 import error_pb2 as error

_STATUS_OF = {
    error.REASON_INVALID_REQUEST: 400,
    error.REASON_CONTEXT_EXCEEDED: 400,
    error.REASON_UNSUPPORTED: 400,
    error.REASON_UNAUTHENTICATED: 401,
    error.REASON_UNKNOWN_MODEL: 404,
    error.REASON_NOT_FOUND: 404,
    error.REASON_TOO_LARGE: 413,
    error.REASON_POISON: 422,
    error.REASON_PREEMPTED: 503,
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
# Use OpenAI's error code where one exists, because clients match on it.
_OPENAI_CODE_OF = {
    error.REASON_CONTEXT_EXCEEDED: "context_length_exceeded",
    error.REASON_UNAUTHENTICATED: "invalid_api_key",
    error.REASON_UNKNOWN_MODEL: "model_not_found",
    error.REASON_OVER_LIMIT: "rate_limit_exceeded",
}
_TYPE_OF = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(NamedTuple):
    status: int
    body: bytes
    content_type: str = JSON


def refusal(status: int, message: str) -> Failure:
    """Create an HTTP-level error, such as 405, that has no `Reason` in the protos."""
    return Failure(error.REASON_INVALID_REQUEST, message, http=error.HttpReply(status=status))


def status_of(failure: Failure) -> int:
    if failure.http is not None and 400 <= failure.http.status <= 599:
        return failure.http.status
    return _STATUS_OF.get(failure.reason, 500)


def type_of(status: int) -> str:
    return _TYPE_OF.get(status, "invalid_request_error" if status < 500 else "server_error")


def openai_error(failure: Failure) -> Object:
    return {
        "message": failure.message,
        "type": type_of(status_of(failure)),
        "param": failure.param or None,
        "code": _OPENAI_CODE_OF.get(failure.reason, failure.label),
    }


def upstream_error(failure: Failure) -> Object | None:
    """Return the `error` object of the upstream engine's response, if it has one."""
    try:
        own = msgspec.json.decode(failure.http.body if failure.http else b"")["error"]
    except (LookupError, RecursionError, TypeError, ValueError, msgspec.DecodeError):
        return None
    return own if type(own) is dict else None
