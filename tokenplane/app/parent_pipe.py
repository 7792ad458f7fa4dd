"""The child's end of the socket that ties it to the process that started it.

The parent sends one JSON line with the child's settings, so that no secret stands in a command
line, and another whenever they change. The child answers with JSON lines. The kernel closes the
socket when either process ends, in whatever way, and that is how the other one learns of it.
"""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Self

PIPE_VARIABLE = "_TOKENPLANE_PARENT_FD"
# An orphan has no control plane left to work for. It only gets time to remove its files.
_ORPHAN_SECONDS = 2.0


class Parent:
    def __init__(self, pipe: socket.socket) -> None:
        self._pipe = pipe
        pipe.set_inheritable(False)
        self._lines = pipe.makefile("rb")
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise SystemExit(1)
        handed = json.loads(line)
        self.child_name: str = handed["name"]
        self.settings: dict[str, object] = handed["settings"]
        self.sockets = {key: socket.socket(fileno=fd) for key, fd in handed["sockets"].items()}
        #: Called, on another thread, when `settings` has changed.
        self.on_settings: Callable[[], object] = lambda: None
        threading.Thread(target=self._follow, name="parent-pipe", daemon=True).start()

    @classmethod
    def inherit(cls) -> Self | None:
        fd = os.environ.pop(PIPE_VARIABLE, "")
        return cls(socket.socket(fileno=int(fd))) if fd else None

    def tell_ready(self) -> None:
        self._tell({"ready": True})

    def tell_failure(self, line: str) -> None:
        self._tell({"failure": line})

    def _tell(self, status: dict[str, object]) -> None:
        with contextlib.suppress(OSError):
            self._pipe.sendall(json.dumps(status).encode() + b"\n")

    def _follow(self) -> None:
        """End this process once the parent is gone, even if the event loop is stuck."""
        with contextlib.suppress(OSError, ValueError):
            for line in self._lines:
                self.settings = json.loads(line)["settings"]
                self.on_settings()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)
