"""The process supervisor, which runs the facades of `--workers` and the engines of `up`.

Each child is a `tokenplane` command, connected to this process by a socket pair (parent_pipe.py is
the child's end). The supervisor sends it its settings, and the child reports when it is ready. A
child that exits before it has ever been ready fails the whole service with the child's error
message. After that, it is restarted with exponential backoff.
"""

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
from tokenplane.app.lifetime import Lifetime
from tokenplane.app.parent_pipe import PIPE_VARIABLE

log = logging.getLogger("tokenplane.children")

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 30.0
# A child that ran this long is not in a crash loop, so it is restarted without a delay.
_STABLE_SECONDS = 30.0


class Supervisor:
    def __init__(self, lifetime: Lifetime, settings: Callable[[], Mapping[str, object]]) -> None:
        """`settings` returns the current settings that all children share."""
        self._lifetime, self._settings = lifetime, settings
        self._children: dict[Child, asyncio.Task[None]] = {}

    def start(
        self,
        name: str,
        arguments: Sequence[str],
        overrides: Mapping[str, object] | None = None,
        sockets: Mapping[str, socket.socket] | None = None,
    ) -> "Child":
        """Run `tokenplane ARGUMENTS`, with its own `overrides` and inherited listening sockets."""
        child = Child(name, arguments, lambda: {**self._settings(), **(overrides or {})}, sockets)
        self._children[child] = self._lifetime.spawn(child.run())
        self._lifetime.cleanup.callback(child.stop, signal.SIGKILL)
        return child

    async def wait_until_ready(self) -> None:
        for child in list(self._children):
            await child.ready.wait()

    def send_settings(self) -> None:
        for child in self._children:
            child.send_settings()

    async def stop(self, child: "Child") -> None:
        """Send the child SIGTERM, and wait for its graceful shutdown."""
        child.stop(signal.SIGTERM)
        await self._children[child]


class Child:
    """One supervised command, across all of its restarts."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        settings: Callable[[], Mapping[str, object]],
        sockets: Mapping[str, socket.socket] | None,
    ) -> None:
        self.name = name
        #: Set when the child first reports that it is ready. A restart does not clear it.
        self.ready = asyncio.Event()
        self._arguments = arguments
        self._settings = settings
        self._fds = {key: listener.fileno() for key, listener in (sockets or {}).items()}
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None

    async def run(self) -> None:
        """Keep the child running until `stop`. Raises StartupError if it never became ready."""
        backoff = 0.0
        while not self._stopping.is_set():
            started = time.monotonic()
            cause = await self._run_once()
            if self._stopping.is_set():
                return
            if not self.ready.is_set():
                raise StartupError(cause)
            backoff = 0.0 if time.monotonic() - started > _STABLE_SECONDS else backoff
            log.warning("%s; restarting it in %g s", cause, backoff)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
            backoff = min(max(2 * backoff, _MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)

    def send_settings(self) -> None:
        if self._writer is not None and not self._writer.is_closing():
            message = {"name": self.name, "settings": self._settings(), "sockets": self._fds}
            self._writer.write(json.dumps(msgspec.to_builtins(message)).encode() + b"\n")

    def stop(self, number: signal.Signals) -> None:
        self._stopping.set()
        if self._process:
            self._process.send_signal(number)

    async def _run_once(self) -> str:
        """Run one process until it exits, and return the cause of its exit."""
        parent_end, child_end = socket.socketpair()
        try:
            with child_end:
                self._process = process = self._spawn(child_end.fileno())
        except OSError as problem:
            parent_end.close()
            return f"{self.name} cannot be started: {problem.strerror}"
        reader, writer = await asyncio.open_connection(sock=parent_end)
        failure = ""
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            self._writer = writer
            self.send_settings()
            async for line in reader:
                report = json.loads(line)
                failure = report.get("failure", "")
                if report.get("ready"):
                    self.ready.set()
        status = await asyncio.to_thread(process.wait)
        if failure:
            return f"{self.name}: {failure}"
        if status < 0:
            return f"{self.name} was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"{self.name} exited with status {status}"

    def _spawn(self, pipe: int) -> subprocess.Popen[bytes]:
        # Without -P, a `tokenplane` folder in the working directory would shadow the installed one.
        safe_path = () if os.getcwd() in sys.path else ("-P",)
        # uvloop's subprocess support forks, which is unsafe while gRPC's threads are running.
        return subprocess.Popen(
            [sys.executable, *safe_path, "-m", "tokenplane", *self._arguments],
            stdin=subprocess.DEVNULL,
            env={**os.environ, PIPE_VARIABLE: str(pipe)},
            pass_fds=(pipe, *self._fds.values()),
            # Ctrl-C must reach only the parent, which then stops its children in order.
            process_group=0,
        )
