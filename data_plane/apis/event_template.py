"""Serializes streamed deltas from a template, without building or encoding an object.

A template is an earlier event of the same delta kind, with `%b` in place of its text. Each token
then costs one JSON string encoding and one `%` format. The sidecar uses the inverse trick to parse
an engine's chunks.
"""

import functools
import re
import secrets
from collections.abc import Callable
from operator import itemgetter

from data_plane.codec.jsontext import dump

# Placeholders for a delta's text and timestamp. They are random, so no input can contain them.
TEXT_PLACEHOLDER, TIME_PLACEHOLDER = secrets.token_urlsafe(12), secrets.token_urlsafe(12)
_PLACEHOLDERS = (dump(TEXT_PLACEHOLDER), dump(TIME_PLACEHOLDER))
_ANY_PLACEHOLDER = re.compile(b"|".join(map(re.escape, _PLACEHOLDERS)))


class EventTemplate:
    """A template with a single placeholder, for the text."""

    __slots__ = ("_form",)

    def __init__(self, event: bytes) -> None:
        self._form = _ANY_PLACEHOLDER.sub(b"%b", event.replace(b"%", b"%%"))

    def fill(self, text: str, timestamp: float) -> bytes:
        return self._form % dump(text)


class _GeneralTemplate(EventTemplate):
    """A template with a timestamp or repeated text. `placeholders` lists them in order."""

    __slots__ = ("_arrange",)

    def __init__(self, event: bytes, placeholders: tuple[bytes, ...]) -> None:
        super().__init__(event)
        self._arrange = _arranger(placeholders)

    def fill(self, text: str, timestamp: float) -> bytes:
        return self._form % self._arrange((dump(text), dump(timestamp)))


@functools.lru_cache(maxsize=16)
def _arranger(placeholders: tuple[bytes, ...]) -> Callable[[tuple[bytes, bytes]], object]:
    """Return a function from (text, timestamp) to the format arguments. Shared by all streams."""
    return (
        itemgetter(*map(_PLACEHOLDERS.index, placeholders)) if placeholders else lambda values: ()
    )


def template_of(event: bytes) -> EventTemplate:
    """Build a template from an event that has placeholders instead of a delta's values."""
    placeholders = tuple(_ANY_PLACEHOLDER.findall(event))
    return (
        EventTemplate(event)
        if placeholders == _PLACEHOLDERS[:1]
        else _GeneralTemplate(event, placeholders)
    )
