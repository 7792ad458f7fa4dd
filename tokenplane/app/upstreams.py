"""The sidecars inside `serve`: those of its settings, of AddUpstream, and of POST /register."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace

from control_plane.plane import ControlPlane
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.names import OUTSIDE
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.budget import Budget
from data_plane.runtime.options import UsageError, read_table
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.managed.resolved import ResolvedUpstream
from data_plane.sidecar.settings import SidecarSettings, UpstreamTable
from data_plane.sidecar.upstream.address import Address
from data_plane.wire.channels import join_address
from data_plane.wire.stream import Dialer
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import UpstreamSettings
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_SHUTTING_DOWN
from tokenplane.v1.upstream_pb2 import AddUpstreamRequest, RemoveUpstreamRequest, UpstreamStatus

# These are imported only when needed, so that a router without sidecars loads no HTTP client.
if TYPE_CHECKING:
    from data_plane.sidecar.managed.registrar import Registrar
    from data_plane.sidecar.managed.sidecar import ManagedSidecar
    from data_plane.sidecar.managed.sidecar_set import SidecarSet

_MOST_ADDED = 4096


class Upstreams:
    def __init__(self, config: Configuration, plane: ControlPlane, budget: Budget) -> None:
        self._config, self._plane, self._budget = config, plane, budget
        self._networks = config.get(FacadeSettings).allow_register
        self.may_change = bool(self._networks)
        #: By their engines' names.
        self.listed = listings_of(config)
        self._added: dict[str, UpstreamTable] = {}
        #: The listed ones that RemoveUpstream has taken out, until the file has changed them.
        self._removed: dict[str, str] = {}
        self._dialer: Dialer | None = None
        self._sidecars: SidecarSet | None = None
        self._registrar: Registrar | None = None

    def start(self, dialer: Dialer) -> None:
        self._dialer, config = dialer, self._config
        if self.may_change:
            from data_plane.sidecar.managed.registrar import Registrar

            self._registrar = Registrar(
                self._networks,
                config.get(ControlSettings).splitwise,
                dialer,
                self._registered_settings(),
                config.get(LinkSettings),
                config.get(ProcessSettings),
                self._budget,
            )
        self._apply()

    async def stop(self) -> None:
        self._dialer = None
        await asyncio.gather(*(each.close() for each in (self._registrar, self._sidecars) if each))

    def prepare(self, config: Configuration) -> Callable[[], None]:
        """Gives what puts other settings in force. Raises StartupError."""
        listed = listings_of(config)

        def commit() -> None:
            self._config, self.listed = config, listed
            self._added = {k: v for k, v in self._added.items() if k not in listed}
            self._removed = {
                k: url for k, url in self._removed.items() if k in listed and listed[k].url == url
            }
            if self._registrar:
                self._registrar.configure(self._registered_settings(), config.get(LinkSettings))
            self._apply()

        return commit

    # For AdminService

    def statuses(self) -> list[UpstreamStatus]:
        return self._sidecars.statuses() if self._sidecars else []

    async def register(self, body: str) -> None:
        await self._open_registrar().register(body)

    async def add(self, ask: AddUpstreamRequest) -> UpstreamStatus:
        fields = MessageToDict(ask, preserving_proto_field_name=True)
        fields["role"] = str(fields.get("role", "")).removeprefix("ROLE_").lower()
        try:
            table = read_table(UpstreamTable, fields, "the upstream")
            (listing,) = _checked(self._config, [table]).values()
        except StartupError as problem:
            raise Failure.invalid(str(problem)) from None
        await self._open_registrar().check_allowed(Address.parse(listing.url))
        name, wanted = listing.link.name, self._wanted()
        for other, known in wanted.items():
            if (other == name and name not in self._added) or (
                other != name and known.url == listing.url
            ):
                raise Failure.invalid(f"{known.url} is an upstream already, named {other!r}", "url")
        if len(self._added) >= _MOST_ADDED:
            raise Failure.invalid(f"{_MOST_ADDED} upstreams have been added already")
        self._added[name] = table
        self._apply()
        assert self._sidecars is not None
        return await self._sidecars.settled(name)

    async def remove(self, ask: RemoveUpstreamRequest) -> UpstreamStatus:
        wanted = self._wanted()
        name = ask.url if ask.url in wanted else _name_at(ask.url, wanted)
        if self._added.pop(name, None) is None:
            self._removed[name] = wanted[name].url
        self._apply()
        if ask.wait and self._sidecars:
            await self._sidecars.drained(name)
        return UpstreamStatus(url=wanted[name].url, engine=name, state="draining")

    def _registered_settings(self) -> SidecarSettings:
        """Settings for engines that register themselves, which never get a listed engine's keys."""
        general = self._config.get(SidecarSettings)
        key = self._config.get(UpstreamSettings).registered_api_key
        if key or any(each.settings.dialect != OUTSIDE for each in self.listed.values()):
            return replace(general, upstream_api_key=key, upstream_admin_key="")
        return general

    def _open_registrar(self) -> "Registrar":
        if self._registrar is None or self._dialer is None:
            raise Failure(REASON_SHUTTING_DOWN, "the router is starting or stopping")
        return self._registrar

    def _wanted(self) -> dict[str, ResolvedUpstream]:
        general = self._config.get(SidecarSettings), self._config.get(LinkSettings)
        listed = {name: each for name, each in self.listed.items() if name not in self._removed}
        return listed | {
            name: ResolvedUpstream.of(table, *general) for name, table in self._added.items()
        }

    def _apply(self) -> None:
        wanted = self._wanted()
        if self._dialer is None or not (wanted or self._sidecars):
            return
        if self._sidecars is None:
            from data_plane.sidecar.managed.sidecar_set import SidecarSet

            self._sidecars = SidecarSet(
                self._new_engine, lambda: self._plane.settings.request_timeout_secs
            )
        self._plane.routing.list_engines(list(wanted))
        self._sidecars.change(wanted)

    def _new_engine(self, listing: ResolvedUpstream) -> "ManagedSidecar":
        from data_plane.sidecar.managed.registrar import AllowedResolver
        from data_plane.sidecar.managed.sidecar import ManagedSidecar

        assert self._dialer is not None
        is_listed = any(x.url == listing.url for x in self.listed.values())
        resolver = () if is_listed else (AllowedResolver(self._networks),)
        return ManagedSidecar(
            listing, self._config.get(ProcessSettings), self._dialer, self._budget, *resolver
        )


def listings_of(config: Configuration) -> dict[str, ResolvedUpstream]:
    """By their engines' names, in the order of the flags. Raises StartupError."""
    named = config.get(UpstreamSettings)
    mixed = [*named.upstream, *map(join_address, named.server_hosts, named.server_ports)]
    tables = [UpstreamTable(each) if isinstance(each, str) else each for each in mixed]
    tables += [UpstreamTable(url, role="prefill") for url in named.prefill_addr]
    tables += [UpstreamTable(url, role="decode") for url in named.decode_addr]
    return _checked(config, tables)


def _checked(config: Configuration, tables: Iterable[UpstreamTable]) -> dict[str, ResolvedUpstream]:
    general = config.get(SidecarSettings), config.get(LinkSettings)
    listings: dict[str, ResolvedUpstream] = {}
    for table in tables:
        from data_plane.sidecar.upstream.client import Upstream

        listing = ResolvedUpstream.of(table, *general)
        is_mixed = table.role in ("", "mixed") and listing.settings.dialect != OUTSIDE
        if is_mixed and config.get(ControlSettings).splitwise:
            raise UsageError(
                "--splitwise takes no mixed engine; use --prefill-addr and --decode-addr"
            )
        # The second sidecar of one engine would push the first out of the fleet.
        if listing.link.name in listings:
            raise UsageError(f"the engine {table.name or table.url} is named twice; remove one")
        Upstream(Address.parse(listing.url), listing.settings)  # It checks the key and the files.
        listings[listing.link.name] = listing
    return listings


def _name_at(url: str, wanted: Mapping[str, ResolvedUpstream]) -> str:
    try:
        address = str(Address.parse(url))
        return next(name for name, listing in wanted.items() if listing.url == address)
    except (StartupError, StopIteration):
        raise Failure(REASON_NOT_FOUND, "no upstream has that URL or name", "url") from None
