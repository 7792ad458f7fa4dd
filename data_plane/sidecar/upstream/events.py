"""Parsing a stream of server-sent events from arbitrarily split bytes."""

from data_plane.contract.failure import Failure
from data_plane.sidecar.upstream.replies import malformed_reply
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

DONE = b"[DONE]"
_FIELDS_TO_SKIP = (b"", b"event", b"id", b"retry")


class EventSplitter:
    """Splits a stream into events, with LF line endings and without the final blank line."""

    def __init__(self, limit: int) -> None:
        # The pieces of the incomplete event at the end of the data so far, and their size.
        self._pieces: list[bytes] = []
        self._size = 0
        self._limit = limit
        self._after_cr = False

    @property
    def rest(self) -> bytes:
        return b"".join(self._pieces)

    @property
    def is_between_events(self) -> bool:
        return not (self._pieces or self._after_cr)

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr or b"\r" in data:
            data = self._with_line_feeds(data)
        pieces, events, start = self._pieces, [], 0
        if pieces and pieces[-1].endswith(b"\n"):  # It may be the first half of a blank line.
            pieces[-1], data, self._size = pieces[-1][:-1], b"\n" + data, self._size - 1
        while (end := _find_end(data, start)) >= 0:
            events.append(data[start:end])
            start = end + 2
        if pieces and events:
            events[0] = b"".join([*pieces, events[0]])
            pieces.clear()
            self._size = 0
        if start < len(data):
            pieces.append(data[start:])
            self._size += len(data) - start
            if self._size > self._limit:
                raise too_large(self._limit)
        return events

    def _with_line_feeds(self, data: bytes) -> bytes:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _find_end(data: bytes, start: int) -> int:
    """The offset of the next blank line, or -1. A one-byte search is much faster than two."""
    at = data.find(b"\n", start)
    return at if at < 0 or data.startswith(b"\n\n", at) else data.find(b"\n\n", at)


def data_of(event: bytes) -> bytes:
    """The data of an event. Empty for an SSE comment."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return event[6:].strip()
    # Some engines reject a streaming request with status 200 and plain JSON.
    if event.lstrip().startswith(b"{"):
        return event
    lines = []
    for line in event.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value)
        elif field == b"error":  # Old llama.cpp builds.
            lines.append(b'{"error":%b}' % value)
        elif field not in _FIELDS_TO_SKIP:
            raise malformed_reply(event)
    return b"\n".join(lines).strip()


def too_large(limit: int) -> Failure:
    message = f"the engine sent a reply or event of over {limit} bytes (--max-reply-bytes)"
    return Failure(REASON_ENGINE_FAILED, message)
