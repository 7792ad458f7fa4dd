"""A control plane, engines and facades in the test's own process, over real loopback sockets.

async with Fleet(max_retries=2) as fleet:       # any field of the settings structs
    await fleet.add(SimulatedEngine(...), name="a")
    url = await fleet.facade("grpc")            # or "direct"
"""

import asyncio
import contextlib
from random import Random

from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.services.server import ControlPlaneServer
from control_plane.settings import ControlSettings
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.facade.replicas.client import RemoteInference
from data_plane.runtime.clock import LoopClock
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.wire.channels import open_channel
from tests.harness.processes import free_port
from tests.harness.waiting import until
from tokenplane.v1.admin_pb2_grpc import AdminServiceStub
from tokenplane.v1.inference_pb2_grpc import InferenceServiceStub


def take(kind, settings):
    """Build a settings struct from the entries that are its own, and remove them."""
    return kind(**{name: settings.pop(name) for name in kind.__struct_fields__ if name in settings})


class Fleet:
    def __init__(self, port=0, **settings):
        """What is no setting goes to ControlPlaneServer: metrics, config, sidecars, sharing."""
        settings.setdefault("timeout_graceful_shutdown", 0)
        self.control = take(ControlSettings, settings)
        self.routing = take(RoutingSettings, settings)
        self.access = Access(take(AccessSettings, settings))
        self.process = take(ProcessSettings, settings)
        self._port = port
        self._server_options = settings
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.plane = ControlPlane(self.control, self.routing, LoopClock(), Random(0))
        self.server = ControlPlaneServer(
            self.plane, self.access, self.process, **self._server_options
        )
        self.port = self.server.listen(f"127.0.0.1:{self._port}")
        self.address = f"127.0.0.1:{self.port}"
        await self.server.start()
        self._stack.push_async_callback(self.server.stop)
        self.channel = await self._stack.enter_async_context(
            open_channel(self.address, self.access)
        )
        self.admin = AdminServiceStub(self.channel)
        self.inference = InferenceServiceStub(self.channel)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def add(self, engine, **settings):
        """Attach an engine and give its host. `host.task.cancel()` is a sudden death."""
        settings.setdefault("control_plane", (self.address,))
        settings.setdefault("timeout_graceful_shutdown", 0)
        process = take(ProcessSettings, settings)
        host = EngineHost(engine, LinkSettings(**settings), self.access, process)
        host.task = asyncio.create_task(host.run())
        self._stack.push_async_callback(_end, host.task)
        await until(lambda: host.has_attached or host.task.done())
        if host.task.done():
            host.task.result()
        return host

    async def remote(self, *others):
        """The gRPC interface, connected to this replica and to the other fleets'."""
        fleets = (self, *others)
        remote = RemoteInference([fleet.address for fleet in fleets], self.access)
        await self._stack.enter_async_context(remote)
        await until(lambda: len(remote._streams) == len(fleets))
        return remote

    async def facade(self, transport="direct", **settings):
        """Start a facade, and give its URL. `transport` may also be what `remote` gave."""
        from data_plane.facade.server import FacadeServer
        from data_plane.facade.settings import FacadeSettings

        inference = self.server.inference if transport == "direct" else transport
        inference = await self.remote() if transport == "grpc" else inference
        settings = FacadeSettings(**{"port": free_port()} | settings)
        facade = FacadeServer(
            inference,
            lambda: self.channel,
            settings,
            self.access,
            self.process,
            channels=getattr(inference, "channels", None),
        )
        await facade.start()
        self._stack.push_async_callback(facade.stop)
        return f"{'https' if self.access.settings.tls_cert else 'http'}://127.0.0.1:{settings.port}"

    async def idle(self):
        """Wait until no request, lease or attempt is left."""
        engines = self.plane.registry.engines.values()
        await until(
            lambda: (
                not self.plane.jobs
                and not any(
                    each.leases or each.active_tokens or each.link.attempts for each in engines
                )
            )
        )


async def _end(task):
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
