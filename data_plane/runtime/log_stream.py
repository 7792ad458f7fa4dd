"""A non-blocking stderr. A thread does the writing, and lines are dropped if its buffer fills."""

import contextlib
import os
import select
import threading
from collections import deque

_MAX_BUFFERED_BYTES = 4 << 20
_CLOSING_SECONDS = 1.0


class LogStream:
    def __init__(self, descriptor: int = 2) -> None:
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._texts: deque[bytes] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, name="log", daemon=True).start()

    def write(self, text: str, /) -> None:
        """Queue `text`, which must consist of whole lines."""
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._bytes + len(data) > _MAX_BUFFERED_BYTES:
                self.dropped_lines += data.count(b"\n")
            elif data:
                self._texts.append(data)
                self._bytes += len(data)
                self._changed.notify_all()

    def drain(self) -> None:
        """Wait briefly for the buffer to be written. Call this before the process exits."""
        with self._changed:
            self._changed.wait_for(lambda: not self._bytes, _CLOSING_SECONDS)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._texts)
                data = self._texts.popleft()
            left = memoryview(data)
            # A full disk or a closed pipe must not affect request handling.
            with contextlib.suppress(OSError):
                while left:
                    try:
                        left = left[os.write(self._descriptor, left) :]
                    except BlockingIOError:
                        select.select([], [self._descriptor], [])
            with self._changed:
                self._bytes -= len(data)
                self.dropped_lines += bytes(left).count(b"\n")
                self._changed.notify_all()
