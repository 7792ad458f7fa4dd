"""Counts an engine's output. An engine that is producing output is not ejected for a slow probe."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Sender(Protocol):
    sent: int


class Progress:
    """Most tokens pass only through `stream/template.py`, so each template's own count is added."""

    def __init__(self) -> None:
        self._noted = 0
        self._counts: dict[Sender, int] = {}

    def note(self) -> None:
        self._noted += 1

    @contextmanager
    def watching(self, template: Sender) -> Iterator[None]:
        self._counts[template] = template.sent
        try:
            yield
        finally:
            self._noted += template.sent - self._counts.pop(template)

    @property
    def count(self) -> int:
        """A counter that increases whenever the engine sends output."""
        return self._noted + sum(each.sent - seen for each, seen in self._counts.items())
