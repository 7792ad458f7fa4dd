"""Runs an engine in the fleet, with one link per replica and one capacity shared by all links."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket

import grpc
from google.protobuf.message import DecodeError

from data_plane.access.generated import ENGINE_SECRET
from data_plane.access.keys import Access, bearer, local_secret
from data_plane.contract.failure import Failure, StartupError
from data_plane.runtime.race import first_to_end
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.commands import Commands
from data_plane.sdk.engine import Engine
from data_plane.sdk.link import ControlPlaneLink
from data_plane.sdk.settings import LinkSettings
from data_plane.sdk.state import EngineState
from data_plane.sdk.state_file import StateFile
from data_plane.sdk.workload import Workload
from data_plane.wire.pipe import PipeOpener
from data_plane.wire.presence import Presence
from data_plane.wire.replicas import Replicas
from data_plane.wire.steps import StepOutbox
from tokenplane.v1.engine_pb2 import AttachRequest
from tokenplane.v1.error_pb2 import REASON_SHUTTING_DOWN

_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INVALID_ARGUMENT)
_CLEAN_UP_SECONDS = 3.0

log = logging.getLogger("tokenplane.engine")


class EngineHost:
    # Set once `Engine.describe` has returned.
    state: EngineState
    _commands: Commands | None = None

    def __init__(
        self,
        engine: Engine,
        link: LinkSettings | None = None,
        access: Access | None = None,
        process: ProcessSettings | None = None,
        *,
        open_stream: PipeOpener | None = None,
        presence: Presence | None = None,
    ) -> None:
        """`open_stream` replaces gRPC when the control plane runs in this process."""
        self.engine = engine
        self._workload = Workload()
        self._settings = link or LinkSettings()
        self._access = access or Access()
        self._grace = (process or ProcessSettings()).timeout_graceful_shutdown
        self._open_stream = open_stream
        self._presence = presence or Presence()
        self._replicas = Replicas(self._settings.control_plane, self._access, self._session)
        self._stop = asyncio.Event()
        self._closing = False

    @property
    def links(self) -> list[ControlPlaneLink]:
        return [link for link in self._workload.links if isinstance(link, ControlPlaneLink)]

    @property
    def has_attached(self) -> bool:
        return self._commands is not None and self.state.has_attached

    async def run(self) -> None:
        """Serve until `stop` is called. Raises StartupError if the engine is rejected."""
        try:
            await first_to_end(self._describe(), self._stop.wait())
            if not self._stop.is_set():
                await first_to_end(self._watch(), self._connect(), self._shut_down())
        finally:
            if working := self._workload.tasks:
                await asyncio.wait(working, timeout=_CLEAN_UP_SECONDS)
            for task in (*working, *(self._commands.tasks if self._commands else ())):
                task.cancel()
            await self.engine.close()

    def stop(self, grace: float | None = None) -> None:
        """Stop accepting work. Attempts get `grace` seconds to finish, then move elsewhere."""
        self._grace = self._grace if grace is None else grace
        self._stop.set()

    def configure(self, link: LinkSettings) -> None:
        """Apply new values for the reloadable settings."""
        self._settings = link
        if self._commands is not None:
            self.state.configure(link)

    async def _describe(self) -> None:
        profile = await self.engine.describe()
        # In containers, two engines can have the same host name and the same process id.
        unique = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        name = self._settings.name or profile.name or unique
        self.state = EngineState(self._settings, name, profile, self._presence)
        file = StateFile(self._settings.state_dir, name)
        self._commands = Commands(self.engine, self.state, self._workload, file)

    def _new_link(self, address: str, outbox: StepOutbox) -> ControlPlaneLink:
        assert self._commands is not None
        return ControlPlaneLink(
            self.engine, self.state, self._workload, self._commands, address, outbox
        )

    async def _watch(self) -> None:
        await self.engine.watch(self.state)
        await asyncio.Future()

    async def _shut_down(self) -> None:
        await self._stop.wait()
        self.state.set_condition(stopping=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._workload.until(self._workload.is_idle), self._grace)
        self._closing = True
        why = Failure(REASON_SHUTTING_DOWN, f"engine {self.state.current.name!r} shut down")
        for link in self.links:
            link.close(why)
        await self._workload.until(lambda: not any(link.welcomed for link in self.links))

    async def _connect(self) -> None:
        if self._open_stream is None:
            await self._replicas.keep()
        # Reconnect in a loop: the link drops if the process stalls past the heartbeat timeout.
        while self._open_stream is not None:
            try:
                async with self._open_stream() as pipe:
                    await self._new_link("this process", pipe.steps).run(pipe)
            except Failure as failure:
                raise StartupError(f"the engine was refused: {failure.message}") from None
            self._workload.changed()
            await asyncio.sleep(1)

    async def _session(self, channel: grpc.aio.Channel, address: str) -> None:
        if self._closing:
            await asyncio.Future()
        attach: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            "/tokenplane.v1.EngineService/Attach"
        )
        link, problem = self._new_link(address, StepOutbox(AttachRequest)), "it ended the link"
        secret = self._access.settings.engine_secret or local_secret(
            ENGINE_SECRET, address, self._settings.state_dir
        )
        try:
            await link.run(attach(metadata=bearer(secret)))
        except DecodeError as malformed:
            problem = f"malformed frame: {malformed}"
        except Failure as refusal:  # Keep trying: the replica may be upgraded next.
            problem = refusal.message
        except grpc.aio.AioRpcError as failed:
            problem = failed.details() or failed.code().name
            if failed.code() == grpc.StatusCode.UNAUTHENTICATED:
                problem += (
                    " (--engine-secret). A router with API keys generates one if none is set, "
                    f"in the file {ENGINE_SECRET} of its --state-dir"
                )
            if failed.code() == grpc.StatusCode.ALREADY_EXISTS:
                name = self.state.current.name
                raise StartupError(
                    f"another engine took the name {name!r}; give each its own --name"
                ) from None
            # After a successful attach, one misconfigured replica must not stop the engine.
            if failed.code() in _REFUSALS and not self.has_attached:
                raise StartupError(f"{address} refused the engine: {problem}") from None
        finally:
            self._workload.changed()
        if not link.welcomed:
            raise ConnectionError(problem)
        if not self._closing:
            log.warning("lost the control plane at %s: %s", address, problem)
