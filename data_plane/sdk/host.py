"""Runs an engine in the fleet: one link to each replica, and one capacity over all of them."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from data_plane.sdk.commands import Commands
from data_plane.sdk.engine import Engine
from data_plane.sdk.memory import Memory
from data_plane.sdk.news import News
from data_plane.sdk.settings import LinkSettings
from data_plane.sdk.uplink import Uplink
from data_plane.transport.access import bearer
from data_plane.transport.failure import Failure, StartupError
from data_plane.transport.replicas import Replicas
from data_plane.transport.settings import AccessSettings, ProcessSettings
from data_plane.transport.stream import Dialer, first_to_end
from tokenplane.v1.error_pb2 import REASON_SHUTTING_DOWN

_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INVALID_ARGUMENT)
_CLEAN_UP_SECONDS = 3.0

log = logging.getLogger("tokenplane.engine")


class EngineHost:
    news: News
    commands: Commands

    def __init__(
        self,
        engine: Engine,
        link: LinkSettings | None = None,
        access: AccessSettings | None = None,
        process: ProcessSettings | None = None,
        *,
        dialer: Dialer | None = None,
    ) -> None:
        """`dialer` stands in for gRPC when the control plane is in this process."""
        self.engine = engine
        self.links: list[Uplink] = []
        self.has_attached = False
        self._settings = link or LinkSettings()
        self._access = access or AccessSettings()
        self._grace = (process or ProcessSettings()).timeout_graceful_shutdown
        self._dialer = dialer
        self._replicas = Replicas(self._settings.control_plane, self._access, self._session)
        #: The tasks that use the engine's weights or KV, and those that obey commands.
        self._work: set[asyncio.Task[None]] = set()
        self._orders: set[asyncio.Task[None]] = set()
        self._stop = asyncio.Event()
        self._changed = asyncio.Event()
        self._closing = False

    async def run(self) -> None:
        """Serve until `stop`. Raises StartupError if the fleet refuses the engine."""
        try:
            await first_to_end(self._describe(), self._stop.wait())
            if not self._stop.is_set():
                await first_to_end(self._watch(), self._dial(), self._wind_down())
        finally:
            if self._work:
                await asyncio.wait(self._work, timeout=_CLEAN_UP_SECONDS)
            for task in self._work | self._orders:
                task.cancel()
            await self.engine.close()

    def stop(self) -> None:
        """Take no new work, and let the running attempts end or move to another engine."""
        self._stop.set()

    # For the links

    def refusal(self) -> str:
        """Why no new attempt may start, or ""."""
        condition, capacity = self.news.condition, self.news.current.capacity
        if condition.ByteSize():
            return "takes no new work"
        if 0 < capacity <= sum(len(each.running) + len(each.reservations) for each in self.links):
            return "is full"
        return ""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The engine is not idle until this task is done, even if it was cancelled."""
        task = asyncio.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work_done)
        return task

    def spawn_order(self, order: Coroutine[Any, Any, None]) -> None:
        """A command outlives its link: weights must not be left half loaded."""
        task = asyncio.create_task(order)
        self._orders.add(task)
        task.add_done_callback(self._orders.discard)

    def work_changed(self, source: Uplink | None = None) -> None:
        self._changed.set()
        for link in self.links:
            if link is not source:
                link.heart.beat_soon()

    async def idle(self, unless: Callable[[], bool] = bool) -> None:
        """Wait until no replica has an attempt, a reservation or held KV here."""
        while not unless() and (
            self._work or any(link.reservations or link.holds for link in self.links)
        ):
            self._changed.clear()
            await self._changed.wait()

    def _work_done(self, task: asyncio.Task[None]) -> None:
        self._work.discard(task)
        self._changed.set()

    # Life

    async def _describe(self) -> None:
        profile = await self.engine.describe()
        # In containers, two engines can have the same host name and the same process id.
        unique = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        name = self._settings.name or profile.name or unique
        self.news = News(self._settings, name, profile)
        self.commands = Commands(self, Memory(self._settings.state_dir, name))

    async def _watch(self) -> None:
        await self.engine.watch(self.news)
        await asyncio.Future()

    async def _wind_down(self) -> None:
        await self._stop.wait()
        self.news.set_condition(stopping=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.idle(), self._grace)
        self._closing = True
        why = Failure(REASON_SHUTTING_DOWN, f"engine {self.news.current.name!r} shut down")
        for link in self.links:
            link.close(why)
        while any(link.welcomed for link in self.links):
            self._changed.clear()
            await self._changed.wait()

    async def _dial(self) -> None:
        if self._dialer is None:
            await self._replicas.keep()
        # The loop is for a process that stood still for longer than the heartbeat limit.
        while self._dialer is not None:
            try:
                async with self._dialer() as stream:
                    await Uplink(self, "this process").run(stream)
            except Failure as failure:
                raise StartupError(f"the engine was refused: {failure.message}") from None
            except DecodeError as problem:
                log.warning("lost the control plane: malformed frame: %s", problem)
            self.work_changed()
            await asyncio.sleep(1)

    async def _session(self, channel: grpc.aio.Channel, address: str) -> None:
        if self._closing:
            await asyncio.Future()
        attach: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            "/tokenplane.v1.EngineService/Attach"
        )
        link, problem = Uplink(self, address), "it ended the link"
        try:
            await link.run(attach(metadata=bearer(self._access.engine_secret)))
        except DecodeError as malformed:
            problem = f"malformed frame: {malformed}"
        except grpc.aio.AioRpcError as failed:
            problem = failed.details() or failed.code().name
            if failed.code() == grpc.StatusCode.ALREADY_EXISTS:
                name = self.news.current.name
                raise StartupError(
                    f"another engine took the name {name!r}; give each its own --name"
                ) from None
            # Once it has worked, one replica with other settings must not take the engine down.
            if failed.code() in _REFUSALS and not self.has_attached:
                raise StartupError(f"{address} refused the engine: {problem}") from None
        finally:
            self.work_changed()
        if not link.welcomed:
            raise ConnectionError(problem)
        if not self._closing:
            log.warning("lost the control plane at %s: %s", address, problem)
