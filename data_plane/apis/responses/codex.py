"""Makes Codex compact its conversation when the model's context is full.

Codex compacts when the `total_tokens` of a response exceeds the context size that it assumes, which
is usually far larger than the real one. A `context_length_exceeded` error fails its turn, which
ends `codex exec`. So an overflowing turn gets a completed response instead, with `end_turn: false`
and a `total_tokens` above any context. Codex then compacts and continues the same turn. The input
and output counts, which it adds up as usage, stay exact.
"""

from collections.abc import Callable, Sequence

import msgspec

from data_plane.apis.api import Headers, WholeReply, Writer, event_of
from data_plane.apis.responses.writer import bare_response, new_id, usage_json
from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.contract.overflow import is_prompt_too_long
from tokenplane.v1.output_pb2 import Origin, Output, Usage
from tokenplane.v1.response_pb2 import StoredResponse
from tokenplane.v1.step_pb2 import End

ABOVE_ANY_CONTEXT = 10_000_000
# Engines reserve part of the context, so an answer is truncated slightly before its end.
_FULL_SHARE = 0.95
_INCOMPLETE = b"event: response.incomplete\n"
_MODEL_ITEMS = ("function_call", "custom_tool_call", "tool_search_call", "reasoning")


class _TurnMetadata(msgspec.Struct):
    request_kind: str = ""


def request_kind(headers: Headers) -> str:
    """Return Codex's request kind, such as "turn" or "compaction", or "" for other clients."""
    try:
        metadata = headers[b"x-codex-turn-metadata"]
        return msgspec.json.decode(metadata, type=_TurnMetadata).request_kind
    except (KeyError, msgspec.DecodeError, RecursionError, UnicodeError):
        return ""


def can_compact(body: Object) -> bool | None:
    """Whether the model has produced any output since the last compaction.

    If not, compacting frees nothing, and Codex would repeat it forever. Returns None if the
    answer is in the unparsed items before a checkpoint.
    """
    items = body.get("input")
    for item in reversed(items) if type(items) is list else ():
        if item is None:
            return None
        if type(item) is not dict or item.get("type") == "compaction":
            break
        if item.get("role") == "assistant" or item.get("type") in _MODEL_ITEMS:
            return True
    return False


class CodexWriter(Writer):
    """Wraps the writer of a stream, translated or relayed, and changes only its ending."""

    def __init__(self, inner: Writer, compacts: bool, context_of: Callable[[str], int]) -> None:
        """`context_of` gives a model's context size, or 0 if that is not known."""
        self._inner, self._compacts, self._context_of = inner, compacts, context_of
        self._model = ""

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        return self._inner.whole(origin, outputs, end)

    def begin(self, origin: Origin) -> bytes:
        self._model = origin.model
        return self._inner.begin(origin)

    def delta(self, text: str, kind: int, timestamp: float) -> bytes:
        return self._inner.delta(text, kind, timestamp)

    def output(self, output: Output) -> bytes:
        return self._inner.output(output)

    def keep_alive(self, silent_seconds: float) -> bytes:
        """Codex ignores SSE comments, and accepts this event even before `response.created`."""
        events = self._inner.keep_alive(silent_seconds)
        return event_of({"type": "keepalive"}, b"keepalive") if events.startswith(b":") else events

    def ending(self, end: End) -> bytes:
        """Replace the ending if the context truncated the answer. Codex would retry and fail."""
        events, context = self._inner.ending(end), self._context_of(self._model)
        before, found, _ = events.rpartition(_INCOMPLETE)
        tokens = end.usage.prompt_tokens + end.usage.completion_tokens
        if found and 0 < _FULL_SHARE * context <= tokens:
            return before + self._context_full(end.usage)
        return events

    def reworded(self, failure: Failure) -> Failure:
        return self._inner.reworded(failure)

    def in_place_of(self, failure: Failure) -> bytes:
        return (
            self._context_full(Usage()) if self._compacts and is_prompt_too_long(failure) else b""
        )

    def failed(self, failure: Failure) -> bytes:
        return self._inner.failed(failure)

    def record(self) -> StoredResponse | None:
        return self._inner.record()

    def _context_full(self, usage: Usage) -> bytes:
        """Return the final event for a full context.

        A request that must not trigger compaction gets an error. If it is itself a compaction
        request, Codex then drops its oldest item and retries.
        """
        status = "completed" if self._compacts else "failed"
        response = bare_response(new_id("resp"), self._model, 0, status)
        if self._compacts:
            counts = usage_json(usage) | {"total_tokens": ABOVE_ANY_CONTEXT}
            response |= {"end_turn": False, "usage": counts}
        else:
            message = "the answer does not fit in the model's context"
            response["error"] = {"code": "context_length_exceeded", "message": message}
        name = f"response.{status}"
        return event_of({"type": name, "response": response}, name.encode())
