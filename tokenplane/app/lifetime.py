"""The lifecycle of a long-running process: its event loop, signal handling and shutdown.

SIGTERM or SIGINT starts a graceful shutdown, and a second one exits immediately. A timer thread
forces the exit if the shutdown overruns. SIGHUP reloads the settings.
"""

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

# Time beyond --timeout-graceful-shutdown for errors to reach the clients and for children to exit.
_CLOSING_SECONDS = 10.0
# Python waits for threads at exit, and one that downloads or loads a model cannot be cancelled.
_THREAD_EXIT_SECONDS = 2.0
# Open streams hold many young objects but create few cycles, so frequent collections free nothing.
_GC_THRESHOLD = 50_000
# Wrappers such as `timeout` deliver one signal twice: to the process, and to its process group.
_DUPLICATE_SIGNAL_SECONDS = 0.2
_MAX_OPEN_FILES = 1 << 20


class Lifetime:
    """Runs one service, and holds the process-wide objects that its components share."""

    def __init__(self, config: Configuration, parent: Parent | None) -> None:
        self.parent = parent
        #: Runs on every exit except SIGKILL, so its callbacks must be quick.
        self.cleanup = contextlib.ExitStack()
        self.log_stream = LogStream()
        self.cleanup.callback(self.log_stream.drain)
        self.budget = Budget(config.get(ProcessSettings))
        self.presence = Presence(f"{socket.gethostname()}/{os.getpid()}")
        self.reloader = Reloader(config, self.presence, parent)
        #: The process's keys, secrets and certificates. A reload updates them in place.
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
        loop.add_signal_handler(signal.SIGHUP, self.reloader.request_reload)
        if self.parent:
            self.parent.on_settings = lambda: loop.call_soon_threadsafe(
                self.reloader.request_reload
            )
        # Do not close the loop: that waits for its threads, which would delay an error message.
        try:
            with self.cleanup:
                loop.run_until_complete(service(self._config, self))
            if self._failure:
                raise self._failure
        except Exception:
            self._force_exit_after(_THREAD_EXIT_SECONDS, 1)
            raise
        self._force_exit_after(_THREAD_EXIT_SECONDS, 0)

    def spawn(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        """Run a background task. If it raises, the process shuts down with that error."""

        async def guarded() -> None:
            try:
                await work
            except Exception as problem:
                self._failure = self._failure or problem
                self.stop()

        return asyncio.create_task(guarded())

    def started(self) -> None:
        """Start watching the config file. Call this after all components have subscribed."""
        self._watching = self.spawn(self.reloader.watch())
        if self.parent and self._config.reread(self.parent.settings).given != self._config.given:
            self.reloader.request_reload()  # The settings changed during startup.
        # Objects created during startup live until exit, so the collector can skip them.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)

    async def wait_for_stop(self) -> None:
        await self._stopping.wait()

    async def unless_stopping(self, work: Coroutine[object, object, object]) -> bool:
        """Await a startup step. If a shutdown begins first, cancel it and return False."""
        await first_to_end(work, self._stopping.wait())
        return not self._stopping.is_set()

    def _on_signal(self, number: signal.Signals) -> None:
        self.stop()
        # A child ignores a second signal, since both a service manager and its parent send one.
        if self.parent:
            return
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
            log.info("shutting down within %g s; a second signal exits immediately", self._grace)
        elif time.monotonic() - self._signalled_at > _DUPLICATE_SIGNAL_SECONDS:
            self._exit(128 + number)

    def stop(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self._force_exit_after(self._grace + _CLOSING_SECONDS, 1)

    def _force_exit_after(self, seconds: float, status: int) -> None:
        timer = threading.Timer(seconds, self._exit, (status,))
        timer.daemon = True
        timer.start()

    def _exit(self, status: int) -> None:
        self.cleanup.close()
        os._exit(status)


def _raise_open_files_limit() -> None:
    """Raise the soft limit, which is often 1,024, because each stream needs a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an infinite hard limit, but rejects values above a limit of its own.
    for wanted in (_MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard, 10_240):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return
