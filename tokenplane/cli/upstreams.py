"""The sidecars inside `serve`: those that its flags name, and those that POST /register adds."""

import asyncio

from msgspec.structs import replace

from control_plane.settings import ControlSettings
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.options import UsageError
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.address import Address
from data_plane.sidecar.settings import SidecarSettings
from data_plane.wire.channels import join_address
from data_plane.wire.stream import Dialer
from tokenplane.cli.configuration import Configuration
from tokenplane.cli.lifetime import Lifetime
from tokenplane.cli.settings import UpstreamSettings


class Upstreams:
    def __init__(self, config: Configuration, lifetime: Lifetime) -> None:
        self._config = config
        self._lifetime = lifetime
        self.listed = _listed(config)
        self.wanted = bool(self.listed or config.get(FacadeSettings).allow_register)

    def start(self, dialer: Dialer) -> None:
        # Imported here, so that a router without sidecars does not load their HTTP client.
        from data_plane.sidecar.listed import ListedEngine
        from data_plane.sidecar.registrar import Registrar

        config, budget = self._config, self._lifetime.budget
        settings, process = config.get(SidecarSettings), config.get(ProcessSettings)
        self._registrar = Registrar(
            config.get(FacadeSettings).allow_register,
            config.get(ControlSettings).splitwise,
            dialer,
            settings,
            config.get(LinkSettings),
            process,
            budget,
        )
        engines = [
            ListedEngine(url, settings, link, process, dialer, budget)
            for url, link in self.listed.values()
        ]
        self._running = {engine: self._lifetime.keep(engine.run()) for engine in engines}

    async def register(self, body: str) -> None:
        await self._registrar.register(body)

    async def stop(self) -> None:
        for engine in self._running:
            engine.stop()
        await asyncio.gather(self._registrar.close(), *self._running.values())


def _listed(config: Configuration) -> dict[str, tuple[str, LinkSettings]]:
    """Each upstream's URL and settings by its engine's name, in the order of the flags."""
    named, link = config.get(UpstreamSettings), config.get(LinkSettings)
    mixed = [*named.upstream, *map(join_address, named.server_hosts, named.server_ports)]
    if mixed and config.get(ControlSettings).splitwise:
        raise UsageError("--splitwise takes no mixed engine; use --prefill-addr and --decode-addr")
    listed: dict[str, tuple[str, LinkSettings]] = {}
    for role, urls in (("", mixed), ("prefill", named.prefill_addr), ("decode", named.decode_addr)):
        for url in urls:
            name = Address.parse(url).engine_name
            # The second sidecar of one engine would push the first out of the fleet.
            if name in listed:
                raise UsageError(f"the engine {url} is named twice; remove one")
            listed[name] = url, replace(link, role=role)
    return listed
