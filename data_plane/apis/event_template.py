"""Events that are written without building or encoding an object.

The template of a kind of delta is an earlier event of that kind, with `%b` where its text stood.
So a token costs one JSON string and one formatting. `sidecar/template.py` does the reverse at the
other end.
"""

import functools
import re
import secrets
from collections.abc import Callable
from operator import itemgetter

from data_plane.codec.jsontext import dump

#: These stand in an event for a delta's values. No engine or client can know them.
TEXT_MARK, TIME_MARK = secrets.token_urlsafe(12), secrets.token_urlsafe(12)
_MARKS = (dump(TEXT_MARK), dump(TIME_MARK))
_ANY_MARK = re.compile(b"|".join(map(re.escape, _MARKS)))


class EventTemplate:
    """An event with the text in one place."""

    __slots__ = ("_form",)

    def __init__(self, event: bytes) -> None:
        self._form = _ANY_MARK.sub(b"%b", event.replace(b"%", b"%%"))

    def fill(self, text: str, timestamp: float) -> bytes:
        return self._form % dump(text)


class _GeneralTemplate(EventTemplate):
    """An event that has a timestamp, or has the text twice. `marks` are its marks in order."""

    __slots__ = ("_arrange",)

    def __init__(self, event: bytes, marks: tuple[bytes, ...]) -> None:
        super().__init__(event)
        self._arrange = _arranger(marks)

    def fill(self, text: str, timestamp: float) -> bytes:
        return self._form % self._arrange((dump(text), dump(timestamp)))


@functools.lru_cache(maxsize=16)
def _arranger(marks: tuple[bytes, ...]) -> Callable[[tuple[bytes, bytes]], object]:
    """Gives the value for each mark, out of a text and a timestamp. All streams share it."""
    return itemgetter(*map(_MARKS.index, marks)) if marks else lambda values: ()


def template_of(event: bytes) -> EventTemplate:
    """`event` has the marks in place of a delta's values."""
    marks = tuple(_ANY_MARK.findall(event))
    return EventTemplate(event) if marks == _MARKS[:1] else _GeneralTemplate(event, marks)
