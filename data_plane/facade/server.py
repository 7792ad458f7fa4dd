"""Runs the facade's HTTP server: listeners, the timeout sweep and graceful shutdown."""

import asyncio
import functools
import math
import socket
import time
from collections.abc import Callable
from email.utils import formatdate

import grpc
import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.facade.app import Facade
from data_plane.facade.batches.client import Channels
from data_plane.facade.connection import Connection
from data_plane.facade.cork import Corks
from data_plane.facade.cors import with_cors
from data_plane.facade.listener import Listener, max_connections
from data_plane.facade.settings import FacadeSettings
from data_plane.facade.sink import AGENT_KEEP_ALIVE_SECONDS
from data_plane.facade.sockets import bind
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from tokenplane.v1.error_pb2 import REASON_SHUTTING_DOWN

_ERROR_FLUSH_SECONDS = 1.0
_MAX_SWEEP_SECONDS = AGENT_KEEP_ALIVE_SECONDS / 2


class FacadeServer:
    """Serves HTTP on the running event loop. It installs no signal handlers."""

    def __init__(
        self,
        inference: Inference,
        channel: Callable[[], grpc.aio.Channel],
        settings: FacadeSettings,
        access: Access,
        process: ProcessSettings,
        *,
        sockets: dict[str, socket.socket] | None = None,
        budget: Budget | None = None,
        files_per_client: int = 1,
        channels: Channels | None = None,
    ) -> None:
        """`budget` is shared by the process. `files_per_client` is 2 with in-process sidecars."""
        self._budget, self._files_per_client = budget or Budget(process), files_per_client
        self.app = Facade(inference, channel, settings, access, process, self._budget, channels)
        # The bound ports, keyed by setting name. Filled in by `start`.
        self.ports: dict[str, int] = {}
        self._settings, self._access, self._process = settings, access, process
        self._sockets = sockets
        self._state = ServerState()
        self._listeners: list[Listener] = []
        self._sweeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start listening. Raises StartupError."""
        self._access.require(self._settings.host, "api_key", "admin_secret")
        settings, apps = self._settings, dict[str, ASGIApp](self.app.apps)
        apps["port"] = with_cors(self.app, settings.allow_origin)
        sockets = self._sockets or bind(settings)
        corks, limit = Corks(self._budget), max_connections(self._files_per_client)
        self._sweeper = asyncio.create_task(self._sweep())
        for name, listening in sockets.items():
            self.ports[name] = listening.getsockname()[1]
            protocol = functools.partial(Connection, self._config(apps[name]), self._state, corks)
            self._listeners.append(
                Listener(listening, protocol, self, limit, self._access, settings.header_timeout)
            )

    def count_connections(self) -> int:
        return len(self._state.connections)

    def close_idle_connections(self) -> None:
        now = time.monotonic()
        for connection in self._connections():
            connection.close_if_idle(now)

    async def stop(self) -> None:
        """Stop accepting requests. Running ones get the grace period, and then an error."""
        self.app.stopping.set()
        for listener in self._listeners:
            listener.close()
        await self._close_connections(self._process.timeout_graceful_shutdown)
        self.app.inference.fail_all(Failure(REASON_SHUTTING_DOWN, "the router is shutting down"))
        await self._close_connections(_ERROR_FLUSH_SECONDS)
        for connection in self._connections():
            connection.transport.abort()
        tasks = [*self._state.tasks, *filter(None, [self._sweeper])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _config(self, app: ASGIApp) -> uvicorn.Config:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # Trusting them would let a /register caller spoof its address.
            timeout_keep_alive=math.ceil(self._settings.timeout_keep_alive),
        )
        config.load()
        return config

    def _connections(self) -> list[Connection]:
        return [each for each in self._state.connections if isinstance(each, Connection)]

    async def _close_connections(self, timeout: float) -> None:
        """Close each connection once its response is complete, waiting up to `timeout`."""
        deadline = time.monotonic() + timeout
        while self._state.connections and time.monotonic() < deadline:
            for connection in self._connections():
                connection.shutdown()
            await asyncio.sleep(0.05)

    async def _sweep(self) -> None:
        """Enforce timeouts and send keep-alives, with one timer for all connections."""
        settings = self._settings
        limits = (settings.header_timeout, settings.body_timeout, settings.send_timeout)
        # It takes two sweeps to detect that a stream is idle.
        period = min(_MAX_SWEEP_SECONDS, settings.sse_comment_interval / 2, min(limits) / 4)
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            now = time.monotonic()
            for connection in self._connections():
                connection.enforce(now, settings)
            self.app.inference.sweep(period)
            await asyncio.sleep(period)
