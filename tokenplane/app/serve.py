"""`tokenplane serve`: a control plane with its facade and the sidecars of `--upstream`.

The facade runs inside this process, or with `--workers` in child processes that share its listening
sockets. Children reach the control plane through a Unix socket in a private temporary folder.
"""

import asyncio
import importlib
import random
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Self

from control_plane.observe.settings import TelemetrySettings
from control_plane.observe.telemetry import Telemetry
from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.services.server import ControlPlaneServer
from control_plane.settings import ControlSettings
from control_plane.store.backends.sqlite_folder import SqliteFolder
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
from tokenplane.app.batch_endpoints import EndpointLoader
from tokenplane.app.http_ports import bind_http, http_url
from tokenplane.app.lifetime import Lifetime
from tokenplane.app.supervisor import Supervisor
from tokenplane.app.upstreams import Upstreams
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import LogSettings, ServeSettings, UpstreamSettings

# A Unix socket's path is limited to about 100 bytes, and $TMPDIR may be longer than that.
_MAX_TEMP_DIR_BYTES = 70

Stop = Callable[[], Awaitable[None]]


async def serve(config: Configuration, lifetime: Lifetime) -> None:
    async with Router(config, lifetime) as router:
        if await router.start(config.get(ServeSettings).workers):
            print(f"Tokenplane is listening on {router.url}", flush=True)
            print(f"Engines attach at {router.grpc_address}", flush=True)
            if (settings := router.access.settings) != config.get(AccessSettings):
                folder = printable(str(state_folder(settings.state_dir)))
                print(f"Generated secrets are in {folder}; see `tokenplane dashboard`", flush=True)
        await lifetime.wait_for_stop()


class Router:
    """The components that `serve` and `up` run.

    The constructor binds the ports, `async with` runs the gRPC server, and `start` adds the facade
    and the sidecars. Leaving the context shuts everything down gracefully.
    """

    def __init__(self, config: Configuration, lifetime: Lifetime) -> None:
        self._config = config
        self._lifetime = lifetime
        self.access = lifetime.access
        self._process = config.get(ProcessSettings)
        self._supervisor = Supervisor(lifetime, self._child_settings)
        # Listeners stop first. Engines stop afterwards, when no running request needs them.
        self._listener_stops: list[Stop] = []
        self._engine_stops: list[Stop] = []

        grpc = config.get(ServeSettings)
        if not grpc.workers:
            # This import takes a second. Do it before binding, because a load balancer would send
            # requests to a port that is open but not yet served.
            importlib.import_module("data_plane.facade.server")
        grpc_host = grpc.grpc_host or config.get(FacadeSettings).host
        self._sockets = bind_http(config, self.access)
        self.url = http_url(config, self._sockets)
        self.plane = ControlPlane(
            config.get(ControlSettings), config.get(RoutingSettings), LoopClock(), random.Random()
        )
        self._upstreams = Upstreams(config, self.plane, lifetime.budget)
        # GetConfig reports this dictionary, so reloads update it in place.
        self._redacted_config = config.redacted()
        self._server = self._new_server()
        self._upstreams.record_changes_in(self._server.changes)
        port = self._server.listen(join_address(grpc_host, grpc.grpc_port), "--grpc-port")
        self.grpc_address = join_address(grpc_host, port)
        self.folder = lifetime.cleanup.enter_context(_private_folder())
        self._private_address = f"unix:{self.folder}/grpc"
        self._server.listen(self._private_address, "$TMPDIR")
        self._subscribe_to_reloads()

    async def __aenter__(self) -> Self:
        self._channel = open_channel(self._private_address, self.access)
        await self._server.start()
        self._listener_stops.append(self._server.finish)
        return self

    async def __aexit__(self, *_: object) -> None:
        for stops in (self._listener_stops, self._engine_stops):
            await asyncio.gather(*(stop() for stop in stops))
        await self._channel.close()
        await self._server.stop()

    def start_engine(self, name: str, role: str, overrides: Mapping[str, object]) -> None:
        """Run `tokenplane engine` as a child process. Call this before `start`."""
        child = self._supervisor.start(name, ["engine", "--name", name, "--role", role], overrides)
        self._engine_stops.append(partial(self._supervisor.stop, child))

    async def start(self, workers: int) -> bool:
        """Start serving, and wait until all children are ready. False if a stop came first."""
        self._upstreams.start(self._server.open_stream)
        self._engine_stops.append(self._upstreams.stop)
        if workers:
            self._start_workers(workers)
        else:
            await self._start_facade()
        # Reloads must work while an engine is still downloading its model.
        self._lifetime.started()
        return await self._lifetime.unless_stopping(self._supervisor.wait_until_ready())

    def _new_server(self) -> ControlPlaneServer:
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
            config=self._redacted_config,
            budget=self._lifetime.budget,
            forward_headers=config.get(FacadeSettings).forward_header,
            sidecars=self._upstreams,
            endpoints=EndpointLoader(
                self.access, config.get(FacadeSettings), self._process, self._lifetime.budget
            ),
            sharing=config.get(SharingSettings),
            store_folder=self._store_folder(),
        )
        telemetry.watch_store(server.store)
        return server

    def _store_folder(self) -> SqliteFolder:
        http, grpc = self._config.get(FacadeSettings), self._config.get(ServeSettings)
        state = state_folder(self.access.settings.state_dir).absolute()
        return SqliteFolder.of_router(state, http.host, http.port, grpc.grpc_port)

    def _subscribe_to_reloads(self) -> None:
        plane, presence, reloader = self.plane, self._lifetime.presence, self._lifetime.reloader
        settings = self._server.settings
        # Apply only the changed keys, so that other values set through UpdateConfig survive.
        reloader.subscribe(
            [ControlSettings, RoutingSettings],
            lambda new, keys: settings.prepare_reload({key: new.value(key) for key in keys}),
        )
        reloader.subscribe(
            [UpstreamSettings, SidecarSettings, LinkSettings],
            lambda new, _: self._upstreams.prepare(new),
        )
        reloader.on_change.append(self._on_reload)
        self.access.on_first_issued_key.append(self._supervisor.send_settings)
        name = f"control plane {plane.processes.announcement.address}"
        presence.on_change.append(
            lambda: plane.processes.note_config(self, name, presence.state.config)
        )
        self._declare_configured_models()

    def _on_reload(self, keys: set[str]) -> None:
        self._config = self._lifetime.reloader.config
        self._redacted_config.update(self._config.redacted())
        self._server.history.config_changed("the files", keys)
        self._declare_configured_models()
        self._supervisor.send_settings()

    def _declare_configured_models(self) -> None:
        """Add the models that teams and upstreams name to the catalog, before any engine joins."""
        names = [name for team in self.access.settings.team for name in team.models or ()]
        for _, settings, link in self._upstreams.configured.values():
            if settings.dialect != OUTSIDE:
                names += [spec.partition("=")[0].strip() for spec in link.served_model_name[:1]]
        self.plane.catalog.named_elsewhere = names
        self.plane.catalog.configure(self.plane.settings)

    async def _start_facade(self) -> None:
        # Imported here, so that a process with --workers does not load the HTTP stack.
        from data_plane.facade.server import FacadeServer

        has_sidecars = self._upstreams.configured or self._upstreams.may_change
        facade = FacadeServer(
            self._server.inference,
            lambda: self._channel,
            self._config.get(FacadeSettings),
            self.access,
            self._process,
            sockets=self._sockets,
            budget=self._lifetime.budget,
            files_per_client=2 if has_sidecars else 1,
        )
        await facade.start()
        self._listener_stops.append(facade.stop)

    def _start_workers(self, count: int) -> None:
        for number in range(count):
            child = self._supervisor.start(f"facade-{number}", ["facade"], sockets=self._sockets)
            self._listener_stops.append(partial(self._supervisor.stop, child))
        self._listener_stops.append(self._close_sockets)

    async def _close_sockets(self) -> None:
        """Close this process's copies too, or new connections would hang in the listen backlog."""
        for listener in self._sockets.values():
            listener.close()

    def _child_settings(self) -> dict[str, object]:
        # The control plane applies --served-model-name, so engines must not apply it as well.
        own = {"control_plane": [self._private_address], "served_model_name": []}
        # A worker cannot tell from the settings that an issued key has led to a generated secret.
        secret = {"admin_secret": self.access.settings.admin_secret}
        return {**self._config.given, **secret, **own}


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    short_enough = len(tempfile.gettempdir().encode()) <= _MAX_TEMP_DIR_BYTES
    return tempfile.TemporaryDirectory(prefix="tokenplane-", dir=None if short_enough else "/tmp")
