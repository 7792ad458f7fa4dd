"""Events that are written without building or encoding an object.

The template of a kind of delta is an earlier event of that kind, cut where its text stood. So a
token costs one JSON string and one join. `sidecar/template.py` does the reverse at the other end.
"""

import secrets

from data_plane.codec.jsontext import dump

#: These stand in an event for a delta's values. No engine or client can know them.
TEXT_MARK, TIME_MARK = secrets.token_urlsafe(12), secrets.token_urlsafe(12)
_TEXT_MARK_JSON, _TIME_MARK_JSON = dump(TEXT_MARK), dump(TIME_MARK)


class EventTemplate:
    """An event with the text in one place."""

    __slots__ = ("_prefix", "_suffix")

    def __init__(self, event: bytes) -> None:
        self._prefix, _, self._suffix = event.partition(_TEXT_MARK_JSON)

    def fill(self, text: str, timestamp: float) -> bytes:
        return b"".join((self._prefix, dump(text), self._suffix))


class _GeneralTemplate(EventTemplate):
    """An event that has a timestamp, or has the text twice."""

    __slots__ = ()

    def fill(self, text: str, timestamp: float) -> bytes:
        json = dump(text)
        event = b"".join((self._prefix, json, self._suffix.replace(_TEXT_MARK_JSON, json)))
        return event.replace(_TIME_MARK_JSON, dump(timestamp))


def template_of(event: bytes) -> EventTemplate:
    """`event` has the marks in place of a delta's values."""
    is_simple = event.count(_TEXT_MARK_JSON) == 1 and _TIME_MARK_JSON not in event
    return EventTemplate(event) if is_simple else _GeneralTemplate(event)
