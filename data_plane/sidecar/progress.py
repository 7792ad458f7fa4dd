"""Whether an engine gets on with its answers. One that does is not out for a slow probe."""

from collections.abc import Iterator
from contextlib import contextmanager

from data_plane.sidecar.template import Template


class Progress:
    """Tokens that fit a template pass no code but the template's, so its count is read here."""

    def __init__(self) -> None:
        self._noted = 0
        self._counts: dict[Template, int] = {}

    def note(self) -> None:
        self._noted += 1

    @contextmanager
    def watching(self, template: Template) -> Iterator[None]:
        self._counts[template] = template.sent
        try:
            yield
        finally:
            self._noted += template.sent - self._counts.pop(template)

    @property
    def count(self) -> int:
        """It grows with all that the engine says."""
        return self._noted + sum(each.sent - seen for each, seen in self._counts.items())
