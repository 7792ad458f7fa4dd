"""The sidecars inside `serve`: those that its flags name, and those that POST /register adds."""

import asyncio

from msgspec.structs import replace

from control_plane.settings import ControlSettings
from data_plane.facade.settings import FacadeSettings
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.settings import SidecarSettings
from data_plane.transport.channels import join_address
from data_plane.transport.settings import ProcessSettings
from data_plane.transport.stream import Dialer
from tokenplane.cli.configuration import Configuration
from tokenplane.cli.lifetime import Lifetime
from tokenplane.cli.options import UsageError, without_credentials
from tokenplane.cli.settings import UpstreamSettings


class Upstreams:
    def __init__(self, config: Configuration, lifetime: Lifetime) -> None:
        self._config = config
        self._lifetime = lifetime
        self._links = _links(config)
        self.wanted = bool(self._links or config.get(FacadeSettings).allow_register)
        self._hosts: dict[EngineHost, asyncio.Task[None]] = {}

    def start(self, dialer: Dialer) -> None:
        # Imported here, so that a router without sidecars does not load their HTTP client.
        from data_plane.sidecar.engine import Sidecar
        from data_plane.sidecar.registrar import Registrar

        config = self._config
        settings, process = config.get(SidecarSettings), config.get(ProcessSettings)
        self._registrar = Registrar(
            config.get(FacadeSettings).allow_register,
            config.get(ControlSettings).splitwise,
            dialer,
            settings,
            config.get(LinkSettings),
            process,
        )
        hosts = [
            EngineHost(Sidecar(url, settings, link), link, process=process, dialer=dialer)
            for url, link in self._links.items()
        ]
        self._hosts = {host: self._lifetime.keep(host.run()) for host in hosts}

    async def register(self, body: str) -> None:
        await self._registrar.register(body)

    async def stop(self) -> None:
        for host in self._hosts:
            host.stop()
        await asyncio.gather(self._registrar.close(), *self._hosts.values())


def _links(config: Configuration) -> dict[str, LinkSettings]:
    """By the upstream's address."""
    named, link = config.get(UpstreamSettings), config.get(LinkSettings)
    mixed = [*named.upstream, *map(join_address, named.server_hosts, named.server_ports)]
    if mixed and config.get(ControlSettings).splitwise:
        raise UsageError("--splitwise takes no mixed engine; use --prefill-addr and --decode-addr")
    links: dict[str, LinkSettings] = {}
    for role, urls in (("", mixed), ("prefill", named.prefill_addr), ("decode", named.decode_addr)):
        for url in urls:
            # Two sidecars of one engine would have one name, and replace each other for ever.
            if url in links:
                raise UsageError(f"the engine {without_credentials(url)} is named twice")
            links[url] = replace(link, role=role)
    return links
