"""The control plane's gRPC server: the services, health and reflection."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from control_plane.plane import ControlPlane
from control_plane.services.admin import AdminService, Register
from control_plane.services.direct import DirectInference
from control_plane.services.door import Door
from control_plane.services.engines import EngineService
from control_plane.services.handlers import handlers
from control_plane.services.inference import InferenceService
from control_plane.services.responses import ResponseService
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from data_plane.wire import channels
from tokenplane.v1 import admin_pb2, engine_pb2, inference_pb2, response_pb2

# What a message may carry beside a body of the largest size.
_ENVELOPE_BYTES = 1 << 20
_FLUSH_SECONDS = 1.0


class ControlPlaneServer:
    def __init__(
        self,
        plane: ControlPlane,
        access: AccessSettings,
        process: ProcessSettings,
        *,
        metrics: Callable[[], str] = str,
        config: Mapping[str, object] | None = None,
        register: Register | None = None,
        budget: Budget | None = None,
        forward_headers: Iterable[str] = (),
    ) -> None:
        door = Door(process, budget or Budget(process), forward_headers)
        self._plane = plane
        self._access = access
        self._process = process
        self._secrets = secrets = Access(access)
        self._server = channels.new_server(process.max_body_bytes + _ENVELOPE_BYTES)
        self._health = health.aio.HealthServicer()

        #: The `Inference` for a facade in this process.
        self.inference = DirectInference(plane, secrets)
        engines = EngineService(plane)
        #: The Dialer for engines in this process.
        self.dial = engines.dial
        self._calls = InferenceService(self.inference, door)
        admin = AdminService(plane, metrics, config or {}, register)

        self._names = []
        for module, servicer, check_secret in (
            (engine_pb2, engines, secrets.engine),
            (inference_pb2, self._calls, secrets.client),
            (response_pb2, ResponseService(self.inference.responses), secrets.client),
            (admin_pb2, admin, secrets.admin),
        ):
            (service,) = module.DESCRIPTOR.services_by_name.values()
            # An operator must get through when requests have taken all the memory.
            own = Budget(process) if servicer is admin else door.budget
            self._server.add_generic_rpc_handlers([handlers(service, servicer, check_secret, own)])
            self._names.append(service.full_name)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server)

    def listen(self, address: str, flag: str = "--grpc-port") -> int:
        """Bind HOST:PORT or unix:PATH, and give the port. Raises StartupError."""
        if not address.startswith("unix:"):
            host, _ = channels.split_address(address)
            self._secrets.require(host, "api_key", "engine_secret", "admin_secret")
        return channels.listen(self._server, address, self._access, flag)

    async def start(self) -> None:
        for name in self._names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def finish(self) -> None:
        """Refuse new requests, and let the others end. Facades move those that take too long."""
        self._plane.stopping = True
        self._calls.announce_stop()
        await self._health.enter_graceful_shutdown()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._process.timeout_graceful_shutdown):
                while self._plane.jobs:
                    await asyncio.sleep(0.05)
        self._plane.end_requests()

    async def stop(self) -> None:
        """`finish`, and then end every stream."""
        await self.finish()
        self._plane.close()
        for multiplex in self._calls.multiplexes:
            multiplex.outbox.close()
        await self._server.stop(_FLUSH_SECONDS)
