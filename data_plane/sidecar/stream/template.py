"""Templates: a chunk that differs from an earlier one only in its token is not parsed.

Nearly all chunks of a stream are the same bytes around a few values: the token's text, perhaps its
id, perhaps the time. The first such chunk is parsed, and goes to the client as an `Output` that is
marked as a template. Its bytes are also cut at those values, which leaves literals and slots:

    data: {"id":"x","choices":[{"delta":{"reasoning":  TEXT  },"token_ids":[  ID  ]}]}

A later event fits if it has the same literals, and a value of the right form in each slot. Then
only those values travel, as a delta, and the facade puts them into its copy of the marked chunk
(`apis/generation.py`). An event with any other difference fits nothing, so it is parsed, and may
become the next template. A template can therefore cost time, but cannot change an answer.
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
# What may stand in each kind of slot. "copy" is the text once more, and "hidden" is not passed on.
_VALUES = {
    "text": _STRING,
    "copy": _STRING,
    "hidden": _STRING,
    "id": rb"\d{1,9}",
    "time": rb"\d{1,18}\.\d+(?:e-\d{1,3})?|\de-\d{1,3}",
}
_LONGEST_EVENT = 4096
_EVENTS_PER_LOOK = 16
_MOST_TOOL_CALLS = 1 << 20
_read_string = msgspec.json.Decoder(str).decode


class Shape(NamedTuple):
    """Which delta a chunk holds, and under which keys."""

    kind: int
    text_keys: Sequence[str]
    id_key: str = ""
    timestamp_key: str = ""
    #: Keys whose strings change with each token, and that the client does not see.
    hidden_keys: Sequence[str] = ()


def shape_of(choice: Object) -> Shape | None:
    """None unless a chunk's choice brings a delta of choice 0, and nothing else."""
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
            text and len(keys) == 1 and 0 <= index < _MOST_TOOL_CALLS
        ):
            return Shape(TOOL_ARGUMENTS + index, ("arguments",))
    return None


class Template:
    """The literals before the first slot and after the last are compared as bytes.

    They hold what differs between streams. What lies between them is the same for all streams of
    an engine, so it is a regular expression that is compiled once.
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
        #: How many events have fitted.
        self.sent = 0
        self._has_id = bool(shape.id_key)
        self._prefix, self._suffix = literals[0], _shared(literals[-1] + EVENT_END)
        self._match = _middle_matcher(tuple(literals[1:-1]), tuple(slots))
        self._attempt = attempt
        self._outbox, self._id = attempt.unchecked_deltas()

    @classmethod
    def of(cls, event: bytes, shape: Shape, attempt: Attempt) -> Self | None:
        """None if a value cannot be placed beyond doubt, as when its key stands twice."""
        if len(event) > _LONGEST_EVENT:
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
        """Send the event between two offsets, with its blank line, as a delta if it fits.

        This is the path of nearly every token. Its cost is mostly that of the objects that it
        touches, since with hundreds of streams none of them is in the processor's cache.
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
        # An event that is turned down reaches the reader's task, which waits while it is paused.
        if not text or (not sent % _EVENTS_PER_LOOK and self._attempt.paused):
            return False
        self.sent = sent
        token_id = int(found["id"]) if self._has_id else NO_TOKEN
        timestamp = float(found["time"]) if self.timestamp_key else 0.0
        self._outbox.delta(self._id, text, token_id, self.kind, timestamp)
        return True


@functools.lru_cache(maxsize=64)
def _shared(literal: bytes) -> bytes:
    """One copy for all streams that have this literal."""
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
