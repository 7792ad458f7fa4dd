"""Child processes that are kept running. parent_pipe.py holds the child's side."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import msgspec

from data_plane.contract.failure import StartupError
from tokenplane.app.parent_pipe import PIPE_VARIABLE

log = logging.getLogger("tokenplane.children")

_LONGEST_PAUSE = 30.0
# A child that ran this long did not die of a fault at its start, so it is replaced at once.
_STEADY_SECONDS = 30.0


class Child:
    """One `tokenplane` command in a process of its own, started again whenever it dies."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        settings: Callable[[], Mapping[str, object]],
        sockets: Mapping[str, socket.socket] | None = None,
    ) -> None:
        self.name = name
        self.ready = asyncio.Event()
        self._arguments = arguments
        self._settings = settings
        self._fds = {key: listener.fileno() for key, listener in (sockets or {}).items()}
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None

    async def run(self) -> None:
        """Return after `stop`. Raise StartupError if it dies before it was `ready` once."""
        pause = 0.0
        while not self._stopping.is_set():
            began = time.monotonic()
            cause = await self._run_once()
            if self._stopping.is_set():
                return
            if not self.ready.is_set():
                raise StartupError(cause)
            pause = 0.0 if time.monotonic() - began > _STEADY_SECONDS else pause
            log.warning("%s; starting it again in %g s", cause, pause)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            pause = min(max(2 * pause, 0.25), _LONGEST_PAUSE)

    def hand_settings(self) -> None:
        if self._writer is not None and not self._writer.is_closing():
            handed = {"name": self.name, "settings": self._settings(), "sockets": self._fds}
            self._writer.write(json.dumps(msgspec.to_builtins(handed)).encode() + b"\n")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self._stopping.set()
        if self._process:
            self._process.send_signal(how)

    async def _run_once(self) -> str:
        """Run one process to its end, and say why it ended."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._process = process = self._spawn(theirs.fileno())
        except OSError as problem:
            ours.close()
            return f"{self.name} cannot be started: {problem.strerror}"
        reader, writer = await asyncio.open_connection(sock=ours)
        failure = ""
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            self._writer = writer
            self.hand_settings()
            async for line in reader:
                report = json.loads(line)
                failure = report.get("failure", "")
                if report.get("ready"):
                    self.ready.set()
        status = await asyncio.to_thread(process.wait)
        if failure:
            return f"{self.name}: {failure}"
        if status < 0:
            return f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"{self.name} exited with status {status}"

    def _spawn(self, pipe: int) -> subprocess.Popen[bytes]:
        # The child must import what this process did, not a namesake in the working directory.
        safe_path = () if os.getcwd() in sys.path else ("-P",)
        # Not the event loop's subprocess: uvloop forks, which is unsafe beside gRPC's threads.
        return subprocess.Popen(
            [sys.executable, *safe_path, "-m", "tokenplane", *self._arguments],
            stdin=subprocess.DEVNULL,
            env={**os.environ, PIPE_VARIABLE: str(pipe)},
            pass_fds=(pipe, *self._fds.values()),
            # Ctrl-C must reach the parent alone, which stops its children in order.
            process_group=0,
        )
