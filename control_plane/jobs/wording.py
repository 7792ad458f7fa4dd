"""What may be logged and kept of an error. An engine's own words can quote the prompt."""

import re

from data_plane.contract.failure import Failure
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.request_pb2 import Request

LONGEST = 256
# The router words these errors itself.
_OWN_WORDS = frozenset(
    (
        error.REASON_CANCELLED,
        error.REASON_ENGINE_LOST,
        error.REASON_INTERNAL,
        error.REASON_OVER_LIMIT,
        error.REASON_POISON,
        error.REASON_SHUTTING_DOWN,
        error.REASON_TIMEOUT,
        error.REASON_UNAVAILABLE,
        error.REASON_UNKNOWN_MODEL,
    )
)
# These tell an operator what is wrong with an engine. The others only find fault with the request.
_ABOUT_THE_ENGINE = frozenset(
    (error.REASON_BUSY, error.REASON_CANNOT_RESUME, error.REASON_ENGINE_FAILED)
)
_WORD = re.compile(r"\w+(?:[-.@]\w+)*")
# JSON in an error is a piece of a request or of an answer.
_JSON = re.compile(r"""b?['"]?[\[{]\s*(\\*["']|[\[{]|\d+,).*""", re.DOTALL)
_TELLING_LENGTH = 8
_SEARCHED_BYTES = 128 << 10
_CUT = "..."


def safe_message(failure: Failure, request: Request) -> str:
    """Its message less all that it shares with the request, or "" if that leaves nothing of use."""
    message = failure.message[:LONGEST]
    if failure.reason in _OWN_WORDS and failure.http is None:
        return message
    if failure.reason not in _OWN_WORDS | _ABOUT_THE_ENGINE:
        return ""
    sent = request.SerializeToString()
    if len(sent) > 2 * _SEARCHED_BYTES:
        sent = sent[:_SEARCHED_BYTES] + sent[-_SEARCHED_BYTES:]
    return _without(_JSON.sub(_CUT, message), sent)


def _without(message: str, sent: bytes) -> str:
    """Cut each long word, and each pair of words, that is also in `sent`."""
    words = list(_WORD.finditer(message))
    shown: list[str] = []
    at = 0
    for first, second in zip(words, [*words[1:], *words[-1:]], strict=True):
        for end in (second.end(), first.end()):
            piece = message[first.start() : end]
            if len(piece) >= _TELLING_LENGTH and piece.encode() in sent:
                if first.start() > at + 1 or not shown:
                    shown += message[at : first.start()], _CUT
                at = max(at, end)
                break
    return "".join((*shown, message[at:]))
