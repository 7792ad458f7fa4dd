"""The per-token fast path: forwarding a stream's chunks without parsing their JSON.

Nearly all chunks of a stream are the same bytes around a few values: the token's text, and perhaps
its id and a timestamp. The first such chunk is parsed, and is sent as an `Output` that is marked as
a template. Its bytes are also split at those values, into literals and slots:

    data: {"id":"x","choices":[{"delta":{"reasoning":  TEXT  },"token_ids":[  ID  ]}]}

A later event matches if it has the same literals and a well-formed value in each slot. Only those
values are then sent, as a delta, and the facade inserts them into its copy of the marked chunk
(`apis/generation.py`). An event with any other difference does not match, so it is parsed and may
become the next template. A template can therefore waste time, but cannot change an answer.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import msgspec

from data_plane.codec.jsontext import Object
from data_plane.codec.outputs import REASONING_KEYS
from data_plane.contract.deltas import NO_TOKEN, REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.sdk.attempt import Attempt

EVENT_END = b"\n\n"
_STRING = rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
# The pattern of each kind of slot. "copy" repeats the text, and "hidden" is not forwarded.
_VALUES = {
    "text": _STRING,
    "copy": _STRING,
    "hidden": _STRING,
    "id": rb"\d{1,9}",
    "time": rb"\d{1,18}\.\d+(?:e-\d{1,3})?|\de-\d{1,3}",
}
_MAX_EVENT_BYTES = 4096
_PAUSE_CHECK_INTERVAL = 16
_MAX_TOOL_CALLS = 1 << 20
_read_string = msgspec.json.Decoder(str).decode


class Shape(NamedTuple):
    """The kind of delta in a chunk, and the JSON keys of its variable values."""

    kind: int
    text_keys: Sequence[str]
    id_key: str = ""
    timestamp_key: str = ""
    #: Keys whose strings change with each token, and that the client does not see.
    hidden_keys: Sequence[str] = ()


def shape_of(choice: Object) -> Shape | None:
    """The shape of a chunk's choice. None unless it holds only a delta for choice 0."""
    if choice.get("index") or choice.get("finish_reason") or choice.get("logprobs"):
        return None
    if type(delta := choice.get("delta")) is not dict:
        return Shape(TEXT, ("text",)) if choice.get("text") else None
    keys = [key for key, value in delta.items() if value and key != "role"]
    if keys == ["content"]:
        return Shape(TEXT, keys)
    if keys and all(key in REASONING_KEYS and delta[key] == delta[keys[0]] for key in keys):
        return Shape(REASONING, keys)
    match delta:
        case {"tool_calls": [{"index": int(index), "function": {"arguments": str(text)}}]} if (
            text and len(keys) == 1 and 0 <= index < _MAX_TOOL_CALLS
        ):
            return Shape(TOOL_ARGUMENTS + index, ("arguments",))
    return None


class Template:
    """Matches events against one earlier event, and sends their values as deltas.

    The first and last literals hold what differs between streams, and are compared as bytes. The
    part between them is the same for all of an engine's streams, so it is one cached regular
    expression.
    """

    __slots__ = (
        "_attempt",
        "_has_id",
        "_id",
        "_match",
        "_outbox",
        "_prefix",
        "_suffix",
        "kind",
        "sent",
        "timestamp_key",
    )

    def __init__(
        self, shape: Shape, literals: Sequence[bytes], slots: Sequence[str], attempt: Attempt
    ) -> None:
        self.kind, self.timestamp_key = shape.kind, shape.timestamp_key
        #: The number of events that have matched.
        self.sent = 0
        self._has_id = bool(shape.id_key)
        self._prefix, self._suffix = literals[0], _interned(literals[-1] + EVENT_END)
        self._match = _middle_matcher(tuple(literals[1:-1]), tuple(slots))
        self._attempt = attempt
        self._outbox, self._id = attempt.unchecked_deltas()

    @classmethod
    def of(cls, event: bytes, shape: Shape, attempt: Attempt) -> Self | None:
        """Build a template from an event. None if a value is ambiguous, as when its key repeats."""
        if len(event) > _MAX_EVENT_BYTES:
            return None
        wanted = [(key, "text") for key in shape.text_keys]
        wanted += [(shape.id_key, "id"), (shape.timestamp_key, "time")]
        wanted += [(key, "hidden") for key in shape.hidden_keys]
        spans = []
        for key, slot in wanted:
            if not key:
                continue
            found = _value_pattern(key, slot).search(event)
            if found is None or event.count(b'"%b"' % key.encode()) != 1:
                return None
            spans.append((*found.span(1), slot))
        literals, slots, at = [], list[str](), 0
        for start, end, slot in sorted(spans):
            literals.append(event[at:start])
            slots.append("copy" if slot == "text" and slot in slots else slot)
            at = end
        return cls(shape, [*literals, event[at:]], slots, attempt)

    def send(self, data: bytes, start: int, end: int) -> bool:
        """If `data[start:end]`, an event with its blank line, matches, send it and return True.

        Nearly every token takes this path. Its cost depends mostly on how many objects it touches,
        since with hundreds of streams none of them is in the CPU cache.
        """
        prefix, suffix = self._prefix, self._suffix
        if not (data.startswith(prefix, start) and data.endswith(suffix, start, end)):
            return False
        if (found := self._match(data, start + len(prefix), end - len(suffix))) is None:
            return False
        try:
            text = _read_string(found["text"])
        except (msgspec.DecodeError, UnicodeError):
            return False
        sent = self.sent + 1
        # Backpressure: a declined event goes to the reader's task, which waits while paused.
        if not text or (not sent % _PAUSE_CHECK_INTERVAL and self._attempt.paused):
            return False
        self.sent = sent
        token_id = int(found["id"]) if self._has_id else NO_TOKEN
        timestamp = float(found["time"]) if self.timestamp_key else 0.0
        self._outbox.delta(self._id, text, token_id, self.kind, timestamp)
        return True


@functools.lru_cache(maxsize=64)
def _interned(literal: bytes) -> bytes:
    """Intern a literal, so that all streams share one copy."""
    return literal


@functools.lru_cache(maxsize=64)
def _value_pattern(key: str, slot: str) -> re.Pattern[bytes]:
    value = rb"\[(%b)\]" if slot == "id" else rb"(%b)(?=[,} ])"
    return re.compile(b'"%b": ?' % re.escape(key.encode()) + value % _VALUES[slot])


@functools.lru_cache(maxsize=256)
def _middle_matcher(
    literals: tuple[bytes, ...], slots: tuple[str, ...]
) -> Callable[[bytes, int, int], re.Match[bytes] | None]:
    special = {"copy": b"(?P=text)", "hidden": _STRING}
    parts = [special.get(slot) or b"(?P<%b>%b)" % (slot.encode(), _VALUES[slot]) for slot in slots]
    between = map(re.escape, (*literals, b""))
    return re.compile(
        b"".join(part + literal for part, literal in zip(parts, between, strict=True))
    ).fullmatch
