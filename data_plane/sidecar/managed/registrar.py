"""FastDeploy's POST /register: each engine that registers gets a sidecar in this process."""

import asyncio
import ipaddress
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from aiohappyeyeballs import AddrInfoType
from msgspec.structs import replace

from data_plane.contract.failure import Failure, StartupError
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.engine import Sidecar
from data_plane.sidecar.engines.fastdeploy.registration import FastDeployRegistration, port_of
from data_plane.sidecar.http.connector import resolve
from data_plane.sidecar.probe.monitor import Frozen
from data_plane.sidecar.settings import SidecarSettings
from data_plane.sidecar.upstream.address import Address
from data_plane.sidecar.upstream.client import Dormant
from data_plane.wire.pipe import PipeOpener
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT, REASON_SHUTTING_DOWN

log = logging.getLogger("tokenplane.sidecar")

MAX_ENGINES = 4096
# Less than the five seconds after which FastDeploy's call times out.
_CHECK_SECONDS = 4.0


class AllowedResolver:
    """A DNS resolver that returns only addresses within the networks of --allow-register.

    The check is repeated at each resolution, since a name's addresses can change.
    """

    def __init__(self, networks: Sequence[str]) -> None:
        try:
            self._networks = [ipaddress.ip_network(each, strict=False) for each in networks]
        except ValueError as problem:
            raise StartupError(
                f"--allow-register takes networks like 10.0.0.0/8: {problem}"
            ) from None

    async def __call__(self, host: str, port: int) -> Sequence[AddrInfoType]:
        found = await resolve(host, port)
        if not (allowed := [each for each in found if self._allows(str(each[4][0]))]):
            raise PermissionError(0, "it is outside the networks of --allow-register")
        return allowed

    def _allows(self, host: str) -> bool:
        return any(ipaddress.ip_address(host) in network for network in self._networks)


@dataclass
class _Member:
    registration: FastDeployRegistration
    sidecar: Sidecar
    host: EngineHost


class Registrar:
    def __init__(
        self,
        networks: Sequence[str],
        splitwise: bool,
        open_stream: PipeOpener,
        settings: SidecarSettings,
        link: LinkSettings,
        process: ProcessSettings,
        budget: Budget | None = None,
    ) -> None:
        self._budget = budget
        self._resolver = AllowedResolver(networks)
        self._splitwise = splitwise
        self._open_stream = open_stream
        self._process = process
        self._members: dict[Address, _Member] = {}
        self._running: dict[asyncio.Task[None], EngineHost] = {}
        self._closed = False
        self.configure(settings, link)

    async def register(self, body: str) -> None:
        """Handle a registration. Engines repeat it every few seconds as a heartbeat."""
        registration = FastDeployRegistration.parse(body)
        address, role = registration.address, registration.link_role
        if self._splitwise and role == "mixed":
            raise Failure.invalid("with --splitwise only prefill and decode engines join", "role")
        if not self._splitwise and role != "mixed":
            raise Failure.invalid(f"a {role} engine joins only with --splitwise", "role")
        if self._knows(registration):
            member = self._members[address]
            if member.registration != registration:
                member.registration = registration
                member.sidecar.registered(registration)
            return
        if len(self._members) >= MAX_ENGINES:
            raise Failure(REASON_OVER_LIMIT, f"{MAX_ENGINES} engines are registered already")

        settings, link = self._settings_of(registration)
        sidecar = Sidecar(str(address), settings, link, registration, self._resolver, self._budget)
        joined = False
        try:
            await self._check(address, sidecar)
            if self._closed:
                raise Failure(REASON_SHUTTING_DOWN, "the router is stopping")
            # Another heartbeat may have registered it during the check.
            if joined := not self._knows(registration):
                self._join(registration, sidecar, link)
        finally:
            if not joined:
                await sidecar.close()

    async def check_allowed(self, address: Address) -> None:
        """Raise Failure unless the address is within the allowed networks."""
        try:
            if address.socket_path:
                raise PermissionError(0, "a socket is outside the networks of --allow-register")
            await self._resolver(address.url.host or "", address.url.port or 0)
        except (OSError, UnicodeError) as problem:
            why = getattr(problem, "strerror", problem)
            raise Failure.invalid(f"{address} cannot be added: {why}", "url") from None

    def configure(self, settings: SidecarSettings, link: LinkSettings) -> None:
        self._settings = replace(settings, dialect=settings.dialect or "fastdeploy")
        self._link = link
        for member in self._members.values():
            settings, link = self._settings_of(member.registration)
            member.sidecar.configure(settings, link)
            member.host.configure(link)

    def _settings_of(
        self, registration: FastDeployRegistration
    ) -> tuple[SidecarSettings, LinkSettings]:
        port = port_of(registration.metrics_port) or self._settings.upstream_metrics_port
        link = replace(self._link, name="", role=registration.link_role)
        return replace(self._settings, upstream_metrics_port=port), link

    async def close(self) -> None:
        """Stop all sidecars, and wait for their running requests to finish."""
        self._closed = True
        for host in self._running.values():
            host.stop()
        await asyncio.gather(*self._running)

    def _knows(self, registration: FastDeployRegistration) -> bool:
        member = self._members.get(registration.address)
        return member is not None and member.registration.is_same_engine(registration)

    async def _check(self, address: Address, sidecar: Sidecar) -> None:
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                # The sidecar would refuse this address too, but with a less specific error.
                await self._resolver(address.url.host or "", address.url.port or 0)
                await sidecar.discover()
        except TimeoutError:
            raise Failure.invalid(f"the engine at {address} does not answer") from None
        except (OSError, UnicodeError) as problem:
            why = getattr(problem, "strerror", problem)
            raise Failure.invalid(f"{address} cannot be registered: {why}", "host_ip") from None
        except StartupError as problem:
            raise Failure.invalid(str(problem)) from None
        except Failure as failure:
            # The server may not be an engine, so its reply must not leak to the caller.
            status = f" (status {failure.http.status})" if failure.http else ""
            raise Failure.invalid(f"the engine at {address} is not healthy{status}") from None

    def _join(
        self, registration: FastDeployRegistration, sidecar: Sidecar, link: LinkSettings
    ) -> None:
        host = EngineHost(sidecar, link, process=self._process, open_stream=self._open_stream)
        member = _Member(registration, sidecar, host)
        if replaced := self._members.get(registration.address):
            self._drop(replaced)
        self._members[registration.address] = member

        def on_unhealthy(failure: Failure) -> None:
            # An engine with unloaded weights stays, so that it can be told to load them. A frozen
            # one may only be computing, and dropping it would cut its requests.
            if not isinstance(failure, Dormant | Frozen):
                self._drop(member)

        sidecar.on_unhealthy = on_unhealthy
        sidecar.registered(registration)
        task = asyncio.create_task(self._run(member))
        self._running[task] = host
        task.add_done_callback(self._running.pop)

    async def _run(self, member: _Member) -> None:
        try:
            await member.host.run()
        except StartupError as problem:
            log.warning("%s has left: %s", member.registration.address, problem)
        finally:
            self._drop(member)

    def _drop(self, member: _Member) -> None:
        """Remove an engine from the fleet. Its next heartbeat registers it again."""
        member.host.stop()
        if self._members.get(member.registration.address) is member:
            del self._members[member.registration.address]
