"""The control plane's gRPC server: the services, health and reflection."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from control_plane.observe.history import History
from control_plane.plane import ControlPlane
from control_plane.services.admin import AdminService
from control_plane.services.batches import BatchService
from control_plane.services.direct import DirectInference
from control_plane.services.engines import EngineService
from control_plane.services.handlers import handlers
from control_plane.services.inference import InferenceService
from control_plane.services.ingress import Ingress
from control_plane.services.insight import InsightService
from control_plane.services.keys.service import KeyService
from control_plane.services.live_settings import LiveSettings
from control_plane.services.replicas.deletion import Deleter
from control_plane.services.replicas.fanout import FanoutService
from control_plane.services.replicas.liveness import Liveness
from control_plane.services.replicas.peers import Peers
from control_plane.services.responses import DirectResponses, ResponseService
from control_plane.services.upstreams import Sidecars, UpstreamService
from control_plane.services.usage import UsageReports
from control_plane.store.backends.choice import new_backend
from control_plane.store.backends.sqlite_folder import SqliteFolder
from control_plane.store.changes import Changes
from control_plane.store.limits import SharedLimits
from control_plane.store.responses.copies import ResponseCopies
from control_plane.store.settings import SharingSettings
from control_plane.store.store import Store
from control_plane.store.usage import StoredUsage
from data_plane.access.addresses import is_loopback
from data_plane.access.keys import Access
from data_plane.contract.batches import Endpoints
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.runtime.background import keep_running
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from data_plane.wire import channels
from tokenplane.v1 import (
    admin_pb2,
    batch_pb2,
    engine_pb2,
    identity_pb2,
    inference_pb2,
    key_pb2,
    replica_pb2,
    response_pb2,
)
from tokenplane.v1.error_pb2 import REASON_SHUTTING_DOWN

# The allowance for a gRPC message's other fields, on top of the maximum body size.
_ENVELOPE_BYTES = 1 << 20
_FLUSH_SECONDS = 1.0


class ControlPlaneServer:
    def __init__(
        self,
        plane: ControlPlane,
        access: Access,
        process: ProcessSettings,
        *,
        metrics: Callable[[], str] = str,
        config: Mapping[str, object] | None = None,
        sidecars: Sidecars | None = None,
        sharing: SharingSettings | None = None,
        store_folder: SqliteFolder | None = None,
        budget: Budget | None = None,
        forward_headers: Iterable[str] = (),
        endpoints: Callable[[Inference], Awaitable[Endpoints]] | None = None,
    ) -> None:
        """Raises StartupError. `config` is what GetConfig reports, and the caller may update it.

        `store_folder` is for the default SQLite store. Without it, the default is memory.
        """
        ingress = Ingress(process, budget or Budget(process), forward_headers)
        self._plane = plane
        self._access = access
        self._process = process
        self._sharing = sharing = sharing or SharingSettings()
        self._peers = Peers(plane.processes, access, sharing.peer)
        #: State that outlasts this process. It is open between `start` and `stop`.
        self.store = Store(new_backend(sharing.store, store_folder))
        self.usage = StoredUsage(self.store, plane.quotas, self._peers.id)
        self._limits = SharedLimits(self.store, plane.quotas, plane.processes)
        self.responses = ResponseCopies(self.store, plane.clock, lambda: plane.settings)
        self._deleter = Deleter(self.responses, self._peers)
        self.history = History(plane)
        self._server = channels.new_server(process.max_body_bytes + _ENVELOPE_BYTES)
        self._health = health.aio.HealthServicer()

        #: The `Inference` for a facade in this process.
        self.inference = DirectInference(
            plane, access, DirectResponses(plane, access, self.responses, self._deleter)
        )
        engines = EngineService(plane)
        #: The StreamOpener for engines in this process.
        self.open_stream = engines.open_stream
        self._calls = InferenceService(self.inference, ingress)
        upstreams = UpstreamService(plane.processes, sidecars)
        #: The settings and upstreams that RPCs have changed.
        self.changes = Changes(self.store, plane.usage.wall)
        self.settings = LiveSettings(plane, self.changes, {} if config is None else config)
        self._keys = KeyService(access, self.store, self._peers, self.history.log)
        reports = UsageReports(plane.usage, self.usage, access)
        load_endpoints = partial(endpoints, self.inference) if endpoints else None
        self.batches = BatchService(plane, access, self.store, ingress, load_endpoints)
        admin = FanoutService(
            plane,
            self._peers,
            AdminService(plane, metrics, self.settings, self.history),
            InsightService(
                plane,
                self.history,
                upstreams,
                self.batches.runner,
                self.changes,
                self.store,
                reports,
                self._keys,
            ),
            upstreams,
            self._keys,
        )

        self._names, responses = [], self.inference.responses
        for module, servicer, check_secret in (
            (engine_pb2, engines, access.engine),
            (inference_pb2, self._calls, access.facade),
            (response_pb2, ResponseService(responses), responses.check_secret),
            (batch_pb2, self.batches, access.client),
            (replica_pb2, self._deleter, self._peers.check_secret),
            (identity_pb2, self._keys.directory, access.client),
            (key_pb2, self._keys.sync, self._peers.check_secret),
            (admin_pb2, admin, self._peers.check_secret),
        ):
            (service,) = module.DESCRIPTOR.services_by_name.values()
            # Admin calls have their own memory budget, so they work when requests exhaust theirs.
            own = (
                Budget(process)
                if servicer in (admin, self._deleter, self._keys.sync)
                else ingress.budget
            )
            self._server.add_generic_rpc_handlers(
                [handlers(service, servicer, check_secret, own, access)]
            )
            self._names.append(service.full_name)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server)

    def listen(self, address: str, flag: str = "--grpc-port") -> int:
        """Bind HOST:PORT or unix:PATH, and return the port. Raises StartupError."""
        if address.startswith("unix:"):
            return channels.listen(self._server, address, self._access, flag)
        host, _ = channels.split_address(address)
        self._access.require(host, "api_key", "engine_secret", "admin_secret")
        port = channels.listen(self._server, address, self._access, flag)
        if advertised := self._sharing.advertise_address:
            channels.split_address(advertised)
        self._peers.advertise(advertised or channels.join_address(_reachable(host), port))
        return port

    async def start(self) -> None:
        await self.store.open()
        await self._keys.load()
        await self.changes.start()
        await self.usage.start()
        self._limits.start()
        self.history.replicas.started()
        liveness = Liveness(self._peers, self.history.replicas)
        parts = self._peers, self._deleter, self.responses, self._keys, self.changes, liveness
        self._background = asyncio.create_task(keep_running(*(part.run for part in parts)))
        for name in self._names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        self.batches.start()

    async def finish(self) -> None:
        """Drain: reject new requests, and wait for the running ones up to the shutdown timeout.

        Requests that outlast the timeout are ended, and their facades move them to another replica.
        """
        self._plane.stopping = True
        self._calls.announce_stop()
        for job in self._plane.waiting():
            if job.facts.is_background:  # It may wait for hours, and another replica can take it.
                job.fail(Failure(REASON_SHUTTING_DOWN, "the control plane is shutting down"))
        await self._health.enter_graceful_shutdown()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._process.timeout_graceful_shutdown):
                while self._plane.jobs:
                    await asyncio.sleep(0.05)
        self._plane.end_requests()

    async def stop(self) -> None:
        """Drain with `finish`, then close every stream and the server."""
        await self.finish()
        await self.batches.stop()
        self._background.cancel()
        await asyncio.gather(self._peers.leave(), self.usage.stop(), self._limits.stop())
        self._plane.close()
        for multiplex in self._calls.multiplexes:
            multiplex.outbox.close()
        await self._server.stop(_FLUSH_SECONDS)
        await self.responses.close()
        await self.store.close()


def _reachable(host: str) -> str:
    """The address to advertise. For a wildcard bind, this host's (in Kubernetes, the pod's)."""
    if host not in ("0.0.0.0", "::"):
        return host
    with contextlib.suppress(OSError, UnicodeError):
        family = socket.AF_INET if host == "0.0.0.0" else socket.AF_UNSPEC
        if not is_loopback(
            found := str(socket.getaddrinfo(socket.gethostname(), 0, family)[0][4][0])
        ):
            return found
    return socket.gethostname()
