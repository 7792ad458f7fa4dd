"""The life of a process that serves: its event loop, its signals and its end."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Self

import uvloop

from data_plane.runtime.allocator import release_large_blocks_eagerly
from data_plane.runtime.budget import Budget
from data_plane.runtime.log_stream import LogStream
from data_plane.runtime.race import first_to_end
from data_plane.runtime.settings import ProcessSettings
from data_plane.wire.presence import Presence
from tokenplane.app.logs import set_log_level, set_up_logging
from tokenplane.app.parent_pipe import Parent
from tokenplane.app.reloading import Reloader
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import LogSettings

log = logging.getLogger("tokenplane.process")

# After the graceful time, errors still have to reach the clients and children have to exit.
_CLOSING_SECONDS = 10.0
# A thread that downloads or loads a model cannot be cancelled, and Python would wait for it.
_THREAD_SECONDS = 2.0
# Open streams hold many young objects and make few cycles, so frequent collections find nothing.
_GC_THRESHOLD = 50_000
# Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
_ECHO_SECONDS = 0.2
_MOST_OPEN_FILES = 1 << 20


class Lifetime:
    """`cleanup` runs at every end but kill -9. Its callbacks must be quick."""

    def __init__(self, config: Configuration, parent: Parent | None) -> None:
        self.parent = parent
        self.cleanup = contextlib.ExitStack()
        self.log_stream = LogStream()
        self.cleanup.callback(self.log_stream.drain)
        self.budget = Budget(config.get(ProcessSettings))
        self.presence = Presence(f"{socket.gethostname()}/{os.getpid()}")
        self.reloader = Reloader(config, self.presence, parent)
        #: The process's secrets and certificates, which follow its files.
        self.access = self.reloader.access
        self._config = config
        self._grace = config.get(ProcessSettings).timeout_graceful_shutdown
        self._stopping = asyncio.Event()
        self._signalled_at: float | None = None
        self._failure: Exception | None = None

    def run(self, service: Callable[[Configuration, Self], Awaitable[None]]) -> None:
        name = self.parent.child_name if self.parent else ""
        set_up_logging(self._config.get(LogSettings), name, self.log_stream)
        self.reloader.subscribe(
            [LogSettings], lambda new, _: partial(set_log_level, new.get(LogSettings))
        )
        _raise_open_files_limit()
        release_large_blocks_eagerly()
        loop = uvloop.new_event_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal, number)
        loop.add_signal_handler(signal.SIGHUP, self.reloader.ask)
        if self.parent:
            self.parent.on_settings = lambda: loop.call_soon_threadsafe(self.reloader.ask)
        # The loop is not closed: that would wait for its threads before an error is reported.
        try:
            with self.cleanup:
                loop.run_until_complete(service(self._config, self))
            if self._failure:
                raise self._failure
        except Exception:
            self._exit_in(_THREAD_SECONDS, 1)
            raise
        self._exit_in(_THREAD_SECONDS, 0)

    def keep(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        """Run a part of the service. If it fails, the process stops gracefully with that error."""

        async def guarded() -> None:
            try:
                await work
            except Exception as problem:
                self._failure = self._failure or problem
                self.stop()

        return asyncio.create_task(guarded())

    def started(self) -> None:
        """Every part that follows the config file has said so by now."""
        self._watching = self.keep(self.reloader.watch())
        if (
            self.parent
            and self._config.read_again(self.parent.settings).given != self._config.given
        ):
            self.reloader.ask()  # They changed while it was starting.
        # What exists now lives to the end, so the collector need not look at it again.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)

    @property
    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    async def stopping(self) -> None:
        """Wait until the process is to stop."""
        await self._stopping.wait()

    async def unless_stopping(self, work: Coroutine[object, object, object]) -> bool:
        """Wait for a step of the start, and say whether the process is still to go on."""
        await first_to_end(work, self._stopping.wait())
        return not self.is_stopping

    def _on_signal(self, number: signal.Signals) -> None:
        self.stop()
        # A service manager signals children as well, and their parent then does so again.
        if self.parent:
            return
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
            log.info("stopping within %g s; a second signal ends at once", self._grace)
        elif time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            self._exit(128 + number)

    def stop(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self._exit_in(self._grace + _CLOSING_SECONDS, 1)

    def _exit_in(self, seconds: float, status: int) -> None:
        timer = threading.Timer(seconds, self._exit, (status,))
        timer.daemon = True
        timer.start()

    def _exit(self, status: int) -> None:
        self.cleanup.close()
        os._exit(status)


def _raise_open_files_limit() -> None:
    """Each stream is a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses more than a limit of its own.
    for wanted in (_MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else hard, 10_240):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return
