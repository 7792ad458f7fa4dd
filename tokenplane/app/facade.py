"""`tokenplane facade`: HTTP before control planes elsewhere. Each of `--workers` is one too."""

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

# A facade alone also starts without a control plane, and answers 503 until one comes.
_FIRST_CONTACT_SECONDS = 1.0


async def facade(config: Configuration, lifetime: Lifetime) -> None:
    access = lifetime.access
    sockets = lifetime.parent.sockets if lifetime.parent else bind_http(config, access)
    async with RemoteInference(
        config.get(ReplicaSettings).control_plane, access, lifetime.presence
    ) as inference:
        server = FacadeServer(
            inference,
            inference.channel,
            config.get(FacadeSettings),
            access,
            config.get(ProcessSettings),
            sockets=sockets,
            budget=lifetime.budget,
        )
        # While a new worker waits, the others take the connections.
        patience = None if lifetime.parent else _FIRST_CONTACT_SECONDS
        if not await lifetime.unless_stopping(_contact(inference, patience)):
            return
        await server.start()
        lifetime.started()
        if lifetime.parent:
            lifetime.parent.tell_ready()
        else:
            print(f"Tokenplane is listening on {http_url(config, sockets)}", flush=True)
        await lifetime.stopping()
        await server.stop()


async def _contact(inference: RemoteInference, patience: float | None) -> None:
    """Wait for a replica, so that the first callers are not turned away."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience):
            while True:
                with contextlib.suppress(Failure):
                    inference.channel()
                    return
                await asyncio.sleep(0.01)
