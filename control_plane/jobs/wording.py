"""Redacts error messages for logs and the history, since an engine's error may quote the prompt."""

import re

from data_plane.contract.failure import Failure
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.request_pb2 import Request

_MAX_LENGTH = 256
# The router writes these messages itself.
_ROUTER_ERRORS = frozenset(
    (
        error.REASON_CANCELLED,
        error.REASON_ENGINE_LOST,
        error.REASON_INTERNAL,
        error.REASON_OVER_LIMIT,
        error.REASON_POISON,
        error.REASON_PREEMPTED,
        error.REASON_SHUTTING_DOWN,
        error.REASON_TIMEOUT,
        error.REASON_UNAVAILABLE,
        error.REASON_UNKNOWN_MODEL,
    )
)
# These tell an operator what is wrong with an engine. Other errors are only about the request.
_ENGINE_ERRORS = frozenset(
    (error.REASON_BUSY, error.REASON_CANNOT_RESUME, error.REASON_ENGINE_FAILED)
)
_WORD = re.compile(r"\w+(?:[-.@]\w+)*")
# JSON in an error is a piece of a request or of an answer.
_JSON = re.compile(r"""b?['"]?[\[{]\s*(\\*["']|[\[{]|\d+,).*""", re.DOTALL)
_MIN_REDACTED_LENGTH = 8
_SEARCHED_BYTES = 128 << 10
_CUT = "..."


def safe_message(failure: Failure, request: Request) -> str:
    """The message without any text of the request, or "" if it is of no use to an operator."""
    message = failure.message[:_MAX_LENGTH]
    if failure.reason in _ROUTER_ERRORS and failure.http is None:
        return message
    if failure.reason not in _ROUTER_ERRORS | _ENGINE_ERRORS:
        return ""
    sent = request.SerializeToString()
    if len(sent) > 2 * _SEARCHED_BYTES:
        sent = sent[:_SEARCHED_BYTES] + sent[-_SEARCHED_BYTES:]
    return _without(_JSON.sub(_CUT, message), sent)


def _without(message: str, sent: bytes) -> str:
    """Redact each long word, and each pair of words, that also occurs in `sent`."""
    words = list(_WORD.finditer(message))
    shown: list[str] = []
    at = 0
    for first, second in zip(words, [*words[1:], *words[-1:]], strict=True):
        for end in (second.end(), first.end()):
            piece = message[first.start() : end]
            if len(piece) >= _MIN_REDACTED_LENGTH and piece.encode() in sent:
                if first.start() > at + 1 or not shown:
                    shown += message[at : first.start()], _CUT
                at = max(at, end)
                break
    return "".join((*shown, message[at:]))
