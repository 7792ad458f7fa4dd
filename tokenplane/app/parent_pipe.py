"""A supervised child's end of its socket pair. supervisor.py is the parent's end.

The parent sends the child's settings as one JSON line, so that no secret appears in a command line,
and sends another line whenever they change. The child replies with JSON lines that report its
readiness or a startup error. The kernel closes the socket however a process exits, so each side
detects the other's death as end of file.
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
# An orphaned child has lost its control plane, so it only gets time to remove its files.
_ORPHAN_SECONDS = 2.0


class Parent:
    def __init__(self, pipe: socket.socket) -> None:
        self._pipe = pipe
        pipe.set_inheritable(False)
        self._lines = pipe.makefile("rb")
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise SystemExit(1)
        message = json.loads(line)
        self.child_name: str = message["name"]
        self.settings: dict[str, object] = message["settings"]
        self.sockets = {key: socket.socket(fileno=fd) for key, fd in message["sockets"].items()}
        #: Called on the reader thread after `settings` has changed.
        self.on_settings: Callable[[], object] = lambda: None
        threading.Thread(target=self._read_updates, name="parent-pipe", daemon=True).start()

    @classmethod
    def inherit(cls) -> Self | None:
        """Connect to the supervisor that started this process, if there is one."""
        fd = os.environ.pop(PIPE_VARIABLE, "")
        return cls(socket.socket(fileno=int(fd))) if fd else None

    def report_ready(self) -> None:
        self._report({"ready": True})

    def report_failure(self, message: str) -> None:
        self._report({"failure": message})

    def _report(self, status: dict[str, object]) -> None:
        with contextlib.suppress(OSError):
            self._pipe.sendall(json.dumps(status).encode() + b"\n")

    def _read_updates(self) -> None:
        """Read new settings until the parent dies. Then exit, even if the event loop is stuck."""
        with contextlib.suppress(OSError, ValueError):
            for line in self._lines:
                self.settings = json.loads(line)["settings"]
                self.on_settings()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)
