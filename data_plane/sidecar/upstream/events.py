"""Server-sent events, however the network cuts their bytes."""

from data_plane.contract.failure import Failure
from data_plane.sidecar.upstream.replies import garbage
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

DONE = b"[DONE]"
_FIELDS_TO_SKIP = (b"", b"event", b"id", b"retry")


class EventSplitter:
    """Cuts a stream into events, with LF for each line end and without the blank line."""

    def __init__(self, limit: int) -> None:
        #: The start of the next event.
        self.rest = bytearray()
        self._limit = limit
        self._after_cr = False

    @property
    def is_between_events(self) -> bool:
        return not (self.rest or self._after_cr)

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr or b"\r" in data:
            data = self._with_line_feeds(data)
        if rest := self.rest:
            searched = len(rest) - 1
            rest += data
            if _find_end(rest, searched) < 0:
                if len(rest) > self._limit:
                    raise too_large(self._limit)
                return []
            data = bytes(rest)
            rest.clear()
        events, start = [], 0
        while (end := _find_end(data, start)) >= 0:
            events.append(data[start:end])
            start = end + 2
        rest += data[start:]
        return events

    def _with_line_feeds(self, data: bytes) -> bytes:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _find_end(data: bytes | bytearray, start: int) -> int:
    """Where the next event ends. A search for one byte is many times quicker than for two."""
    at = data.find(b"\n", start)
    return at if at < 0 or data.startswith(b"\n\n", at) else data.find(b"\n\n", at)


def data_of(event: bytes) -> bytes:
    """An event's data. A comment has none."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return event[6:].strip()
    if event.lstrip().startswith(b"{"):  # Some engines refuse a stream with plain JSON under 200.
        return event
    lines = []
    for line in event.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value)
        elif field == b"error":  # Old llama.cpp builds.
            lines.append(b'{"error":%b}' % value)
        elif field not in _FIELDS_TO_SKIP:
            raise garbage(event)
    return b"\n".join(lines).strip()


def too_large(limit: int) -> Failure:
    message = f"the engine sent over {limit} bytes in one piece (--max-reply-bytes)"
    return Failure(REASON_ENGINE_FAILED, message)
