"""`tokenplane facade`: the HTTP server alone, in front of remote control planes.

Each worker process of `serve --workers` also runs this command.
"""

import asyncio
import contextlib

from data_plane.contract.failure import Failure
from data_plane.facade.replicas.client import RemoteInference
from data_plane.facade.server import FacadeServer
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.settings import ProcessSettings
from tokenplane.app.http_ports import bind_http, http_url
from tokenplane.app.lifetime import Lifetime
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import ReplicaSettings

# After this wait a standalone facade starts anyway, and answers 503 until it reaches a replica.
_CONNECT_SECONDS = 1.0


async def facade(config: Configuration, lifetime: Lifetime) -> None:
    access = lifetime.access
    sockets = lifetime.parent.sockets if lifetime.parent else bind_http(config, access)
    async with RemoteInference(
        config.get(ReplicaSettings).control_plane, access, lifetime.presence
    ) as inference:
        access.directory = inference.directory
        server = FacadeServer(
            inference,
            inference.channel,
            config.get(FacadeSettings),
            access,
            config.get(ProcessSettings),
            sockets=sockets,
            budget=lifetime.budget,
            channels=inference.channels,
        )
        # A worker waits without a limit, because the other workers accept its connections.
        timeout = None if lifetime.parent else _CONNECT_SECONDS
        if not await lifetime.unless_stopping(_wait_for_replica(inference, timeout)):
            return
        await server.start()
        lifetime.started()
        if lifetime.parent:
            lifetime.parent.report_ready()
        else:
            print(f"Tokenplane is listening on {http_url(config, sockets)}", flush=True)
        await lifetime.wait_for_stop()
        await server.stop()


async def _wait_for_replica(inference: RemoteInference, timeout: float | None) -> None:
    """Wait for a connection to a replica, so that the first requests do not get 503."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while True:
                with contextlib.suppress(Failure):
                    inference.channel()
                    return
                await asyncio.sleep(0.01)
