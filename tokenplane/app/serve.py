"""`tokenplane serve`: a control plane, its facade, and the sidecars of `--upstream`."""

import asyncio
import importlib
import random
import signal
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from typing import Self

from control_plane.observe.settings import TelemetrySettings
from control_plane.observe.telemetry import Telemetry
from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.services import live_settings
from control_plane.services.server import ControlPlaneServer
from control_plane.settings import ControlSettings
from control_plane.store.settings import SharingSettings
from data_plane.access.settings import AccessSettings
from data_plane.contract.names import OUTSIDE
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.clock import LoopClock
from data_plane.runtime.settings import ProcessSettings
from data_plane.runtime.state_folder import state_folder
from data_plane.runtime.terminal import printable
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.settings import SidecarSettings
from data_plane.wire.channels import join_address, open_channel
from tokenplane.app.http_ports import bind_http, http_url
from tokenplane.app.lifetime import Lifetime
from tokenplane.app.supervisor import Child
from tokenplane.app.upstreams import Upstreams
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import LogSettings, ServeSettings, UpstreamSettings

# A socket's path holds about 100 bytes, and $TMPDIR may be longer than that.
_LONGEST_TEMP_DIR = 70

Stop = Callable[[], Awaitable[None]]


async def serve(config: Configuration, lifetime: Lifetime) -> None:
    async with Router(config, lifetime) as router:
        if await router.open(config.get(ServeSettings).workers):
            print(f"Tokenplane is listening on {router.url}", flush=True)
            print(f"Engines attach at {router.grpc_address}", flush=True)
            if (settings := router.access.settings) != config.get(AccessSettings):
                folder = printable(str(state_folder(settings.state_dir)))
                print(f"Generated secrets are in {folder}; see `tokenplane dashboard`", flush=True)
        await lifetime.stopping()


class Router:
    """Everything that `serve` runs. Making one binds its ports, and leaving it stops its parts."""

    def __init__(self, config: Configuration, lifetime: Lifetime) -> None:
        self._config = config
        self._lifetime = lifetime
        self.access = lifetime.access
        self._process = config.get(ProcessSettings)
        # The parts that take requests stop first, and the engines when nothing needs them.
        self._front: list[Stop] = []
        self._engines: list[Stop] = []
        self._children: list[Child] = []

        grpc = config.get(ServeSettings)
        if not grpc.workers:
            # It takes a second. An open port that does not answer would hold a balancer's requests.
            importlib.import_module("data_plane.facade.server")
        grpc_host = grpc.grpc_host or config.get(FacadeSettings).host
        self._sockets = bind_http(config, self.access)
        self.url = http_url(config, self._sockets)
        self.plane = ControlPlane(
            config.get(ControlSettings), config.get(RoutingSettings), LoopClock(), random.Random()
        )
        self._upstreams = Upstreams(config, self.plane, lifetime.budget)
        self._shown = config.shown()
        self._server = self._control_plane()
        port = self._server.listen(join_address(grpc_host, grpc.grpc_port), "--grpc-port")
        self.grpc_address = join_address(grpc_host, port)
        self.folder = lifetime.cleanup.enter_context(_private_folder())
        self.private_address = f"unix:{self.folder}/grpc"
        self._server.listen(self.private_address, "$TMPDIR")
        self._follow_the_config()

    async def __aenter__(self) -> Self:
        self.channel = open_channel(self.private_address, self.access)
        await self._server.start()
        self._front.append(self._server.finish)
        return self

    async def __aexit__(self, *_: object) -> None:
        for parts in (self._front, self._engines):
            await asyncio.gather(*(stop() for stop in parts))
        await self.channel.close()
        await self._server.stop()

    async def open(self, workers: int) -> bool:
        """Start taking requests, and say whether that came about before the process was to stop."""
        self._upstreams.start(self._server.dial)
        self._engines.append(self._upstreams.stop)
        if workers:
            await self._lifetime.unless_stopping(self._start_workers(workers))
        else:
            await self._start_facade()
        self._lifetime.started()
        return not self._lifetime.is_stopping

    def start_engine(self, name: str, role: str, settings: Mapping[str, object]) -> Child:
        arguments = ["engine", "--name", name, "--role", role]
        child = Child(name, arguments, lambda: self._handed() | dict(settings))
        self._engines.append(self._keep(child))
        return child

    def _control_plane(self) -> ControlPlaneServer:
        config, plane = self._config, self.plane
        json_log = config.get(LogSettings).log_format == "json"
        telemetry = Telemetry(
            plane,
            config.get(TelemetrySettings),
            self._lifetime.log_stream,
            self._lifetime.budget,
            json_log=json_log,
        )
        self._lifetime.cleanup.callback(telemetry.close)
        server = ControlPlaneServer(
            plane,
            self.access,
            self._process,
            metrics=telemetry.metrics,
            config=self._shown,
            budget=self._lifetime.budget,
            forward_headers=config.get(FacadeSettings).forward_header,
            sidecars=self._upstreams,
            sharing=config.get(SharingSettings),
        )
        telemetry.watch_store(server.store)
        return server

    def _follow_the_config(self) -> None:
        plane, presence, reloader = self.plane, self._lifetime.presence, self._lifetime.reloader
        # What UpdateConfig has set stays, unless the file changes that very setting.
        reloader.subscribe(
            [ControlSettings, RoutingSettings],
            lambda new, keys: live_settings.prepare(plane, {key: new.value(key) for key in keys}),
        )
        reloader.subscribe(
            [UpstreamSettings, SidecarSettings, LinkSettings],
            lambda new, _: self._upstreams.prepare(new),
        )
        reloader.on_change.append(self._config_changed)
        name = f"control plane {plane.processes.card.address}"
        presence.on_change.append(
            lambda: plane.processes.note_config(self, name, presence.state.config)
        )
        self._expect_named_models()

    def _config_changed(self, keys: set[str]) -> None:
        self._config = self._lifetime.reloader.config
        self._shown.update(self._config.shown())
        self._server.history.config_changed("the files", keys)
        self._expect_named_models()
        for child in self._children:
            child.hand_settings()

    def _expect_named_models(self) -> None:
        names = [name for team in self.access.settings.team for name in team.models or ()]
        for _, settings, link in self._upstreams.listed.values():
            if settings.dialect != OUTSIDE:
                names += [spec.partition("=")[0].strip() for spec in link.served_model_name[:1]]
        self.plane.catalog.named_elsewhere = names
        self.plane.catalog.configure(self.plane.settings)

    async def _start_facade(self) -> None:
        # Imported here, so that a parent of workers does not load the HTTP stack.
        from data_plane.facade.server import FacadeServer

        facade = FacadeServer(
            self._server.inference,
            lambda: self.channel,
            self._config.get(FacadeSettings),
            self.access,
            self._process,
            sockets=self._sockets,
            budget=self._lifetime.budget,
            files_per_client=2 if self._upstreams.listed or self._upstreams.may_change else 1,
        )
        await facade.start()
        self._front.append(facade.stop)

    async def _start_workers(self, count: int) -> None:
        workers = [
            Child(f"facade-{number}", ["facade"], self._handed, self._sockets)
            for number in range(count)
        ]
        self._front += [*map(self._keep, workers), self._close_sockets]
        for worker in workers:
            await worker.ready.wait()

    async def _close_sockets(self) -> None:
        """While the parent holds a port, new connections would wait in its backlog for nobody."""
        for listener in self._sockets.values():
            listener.close()

    def _handed(self) -> dict[str, object]:
        # The control plane gives the public names, so engines must keep their own.
        own = {"control_plane": [self.private_address], "served_model_name": []}
        return {**self._config.given, **own}

    def _keep(self, child: Child) -> Stop:
        running = self._lifetime.keep(child.run())
        self._children.append(child)

        async def stop() -> None:
            child.stop()
            await running

        self._lifetime.cleanup.callback(child.stop, signal.SIGKILL)
        return stop


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    short_enough = len(tempfile.gettempdir().encode()) <= _LONGEST_TEMP_DIR
    return tempfile.TemporaryDirectory(prefix="tokenplane-", dir=None if short_enough else "/tmp")
