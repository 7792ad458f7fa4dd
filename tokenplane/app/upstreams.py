"""The sidecars that run inside `serve`, one for each upstream (an HTTP engine given by its URL).

Upstreams come from three sources: the settings, the AddUpstream RPC, and `POST /register`. The
first two form the desired set, to which the running sidecars are reconciled after each change.
Engines that register themselves are managed by the `Registrar`.
"""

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
from data_plane.wire.stream import StreamOpener
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import UpstreamSettings
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_SHUTTING_DOWN
from tokenplane.v1.upstream_pb2 import AddUpstreamRequest, RemoveUpstreamRequest, UpstreamStatus

# These are imported only when needed, so that a router without sidecars loads no HTTP client.
if TYPE_CHECKING:
    from data_plane.sidecar.managed.registrar import Registrar
    from data_plane.sidecar.managed.sidecar import ManagedSidecar
    from data_plane.sidecar.managed.sidecar_set import SidecarSet

_MAX_ADDED = 4096


class Upstreams:
    def __init__(self, config: Configuration, plane: ControlPlane, budget: Budget) -> None:
        self._config, self._plane, self._budget = config, plane, budget
        self._networks = config.get(FacadeSettings).allow_register
        #: Whether upstreams can be added and registered at run time, which needs --allow-register.
        self.may_change = bool(self._networks)
        #: The upstreams from the settings, by engine name.
        self.configured = configured_upstreams(config)
        self._added: dict[str, UpstreamTable] = {}
        # Name to URL of the configured upstreams that RemoveUpstream removed. An entry lasts until
        # the config file drops that upstream or changes its URL.
        self._removed: dict[str, str] = {}
        self._open_stream: StreamOpener | None = None
        self._sidecars: SidecarSet | None = None
        self._registrar: Registrar | None = None

    def start(self, open_stream: StreamOpener) -> None:
        self._open_stream, config = open_stream, self._config
        if self.may_change:
            from data_plane.sidecar.managed.registrar import Registrar

            self._registrar = Registrar(
                self._networks,
                config.get(ControlSettings).splitwise,
                open_stream,
                self._registered_settings(),
                config.get(LinkSettings),
                config.get(ProcessSettings),
                self._budget,
            )
        self._reconcile()

    async def stop(self) -> None:
        self._open_stream = None
        await asyncio.gather(*(each.close() for each in (self._registrar, self._sidecars) if each))

    def prepare(self, config: Configuration) -> Callable[[], None]:
        """Validate new settings, and return the function that applies them. Raises StartupError."""
        configured = configured_upstreams(config)

        def commit() -> None:
            self._config, self.configured = config, configured
            self._added = {k: v for k, v in self._added.items() if k not in configured}
            self._removed = {
                k: url
                for k, url in self._removed.items()
                if k in configured and configured[k].url == url
            }
            if self._registrar:
                self._registrar.configure(self._registered_settings(), config.get(LinkSettings))
            self._reconcile()

        return commit

    # Called by AdminService

    def statuses(self) -> list[UpstreamStatus]:
        return self._sidecars.statuses() if self._sidecars else []

    async def register(self, body: str) -> None:
        await self._running_registrar().register(body)

    async def add(self, request: AddUpstreamRequest) -> UpstreamStatus:
        fields = MessageToDict(request, preserving_proto_field_name=True)
        fields["role"] = str(fields.get("role", "")).removeprefix("ROLE_").lower()
        try:
            table = read_table(UpstreamTable, fields, "the upstream")
            (upstream,) = _resolve(self._config, [table]).values()
        except StartupError as problem:
            raise Failure.invalid(str(problem)) from None
        await self._running_registrar().check_allowed(Address.parse(upstream.url))
        name, desired = upstream.link.name, self._desired()
        for other, known in desired.items():
            if (other == name and name not in self._added) or (
                other != name and known.url == upstream.url
            ):
                raise Failure.invalid(f"{known.url} is already an upstream, named {other!r}", "url")
        if len(self._added) >= _MAX_ADDED:
            raise Failure.invalid(f"at most {_MAX_ADDED} upstreams can be added")
        self._added[name] = table
        self._reconcile()
        assert self._sidecars is not None
        return await self._sidecars.settled(name)

    async def remove(self, request: RemoveUpstreamRequest) -> UpstreamStatus:
        desired = self._desired()
        name = request.url if request.url in desired else _name_by_url(request.url, desired)
        if self._added.pop(name, None) is None:
            self._removed[name] = desired[name].url
        self._reconcile()
        if request.wait and self._sidecars:
            await self._sidecars.drained(name)
        return UpstreamStatus(url=desired[name].url, engine=name, state="draining")

    def _registered_settings(self) -> SidecarSettings:
        """Settings for self-registered engines, which must not get a configured engine's keys."""
        defaults = self._config.get(SidecarSettings)
        key = self._config.get(UpstreamSettings).registered_api_key
        if key or any(each.settings.dialect != OUTSIDE for each in self.configured.values()):
            return replace(defaults, upstream_api_key=key, upstream_admin_key="")
        return defaults

    def _running_registrar(self) -> "Registrar":
        if self._registrar is None or self._open_stream is None:
            raise Failure(REASON_SHUTTING_DOWN, "the router is starting or stopping")
        return self._registrar

    def _desired(self) -> dict[str, ResolvedUpstream]:
        defaults = self._config.get(SidecarSettings), self._config.get(LinkSettings)
        configured = {
            name: each for name, each in self.configured.items() if name not in self._removed
        }
        return configured | {
            name: ResolvedUpstream.of(table, *defaults) for name, table in self._added.items()
        }

    def _reconcile(self) -> None:
        desired = self._desired()
        if self._open_stream is None or not (desired or self._sidecars):
            return
        if self._sidecars is None:
            from data_plane.sidecar.managed.sidecar_set import SidecarSet

            self._sidecars = SidecarSet(
                self._new_sidecar, lambda: self._plane.settings.request_timeout_secs
            )
        self._plane.routing.list_engines(list(desired))
        self._sidecars.change(desired)

    def _new_sidecar(self, upstream: ResolvedUpstream) -> "ManagedSidecar":
        from data_plane.sidecar.managed.registrar import AllowedResolver
        from data_plane.sidecar.managed.sidecar import ManagedSidecar

        assert self._open_stream is not None
        is_configured = any(x.url == upstream.url for x in self.configured.values())
        # An upstream that was added by RPC may connect only to the --allow-register networks.
        resolver = () if is_configured else (AllowedResolver(self._networks),)
        return ManagedSidecar(
            upstream, self._config.get(ProcessSettings), self._open_stream, self._budget, *resolver
        )


def configured_upstreams(config: Configuration) -> dict[str, ResolvedUpstream]:
    """Return the upstreams by engine name, in the order of the flags. Raises StartupError."""
    settings = config.get(UpstreamSettings)
    mixed = [*settings.upstream, *map(join_address, settings.server_hosts, settings.server_ports)]
    tables = [UpstreamTable(each) if isinstance(each, str) else each for each in mixed]
    tables += [UpstreamTable(url, role="prefill") for url in settings.prefill_addr]
    tables += [UpstreamTable(url, role="decode") for url in settings.decode_addr]
    return _resolve(config, tables)


def _resolve(config: Configuration, tables: Iterable[UpstreamTable]) -> dict[str, ResolvedUpstream]:
    defaults = config.get(SidecarSettings), config.get(LinkSettings)
    resolved: dict[str, ResolvedUpstream] = {}
    for table in tables:
        from data_plane.sidecar.upstream.client import Upstream

        upstream = ResolvedUpstream.of(table, *defaults)
        is_mixed = table.role in ("", "mixed") and upstream.settings.dialect != OUTSIDE
        if is_mixed and config.get(ControlSettings).splitwise:
            raise UsageError(
                "--splitwise excludes mixed engines; use --prefill-addr and --decode-addr"
            )
        # A second sidecar with the same name would evict the first from the fleet.
        if upstream.link.name in resolved:
            raise UsageError(f"the engine {table.name or table.url} is named twice; remove one")
        # Constructing the client validates the API key and the certificate files.
        Upstream(Address.parse(upstream.url), upstream.settings)
        resolved[upstream.link.name] = upstream
    return resolved


def _name_by_url(url: str, desired: Mapping[str, ResolvedUpstream]) -> str:
    try:
        address = str(Address.parse(url))
        return next(name for name, upstream in desired.items() if upstream.url == address)
    except (StartupError, StopIteration):
        raise Failure(REASON_NOT_FOUND, "no upstream has that URL or name", "url") from None
