"""The sidecars that run inside `serve`, one for each upstream (an HTTP engine given by its URL).

Upstreams come from three sources: the settings, the AddUpstream RPC, and `POST /register`. The
first two form the desired set, to which the running sidecars are reconciled after each change.
Engines that register themselves are managed by the `Registrar`.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import msgspec
from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace

from control_plane.plane import ControlPlane
from control_plane.settings import ControlSettings
from control_plane.store.changes import Changes, Edit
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
from data_plane.wire.pipe import PipeOpener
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
_KIND = "upstream"


class Upstreams:
    def __init__(self, config: Configuration, plane: ControlPlane, budget: Budget) -> None:
        self._config, self._plane, self._budget = config, plane, budget
        self._networks = config.get(FacadeSettings).allow_register
        #: Whether upstreams can be added and registered at run time, which needs --allow-register.
        self.may_change = bool(self._networks)
        #: The upstreams from the settings, by engine name.
        self.configured = configured_upstreams(config)
        # By name, the upstreams that RPCs have added, and None for each that they have removed.
        self._changed: dict[str, UpstreamTable | None] = {}
        # The added ones, resolved with the current settings.
        self._added: dict[str, ResolvedUpstream] = {}
        self._open_stream: PipeOpener | None = None
        self._sidecars: SidecarSet | None = None
        self._registrar: Registrar | None = None

    def record_changes_in(self, changes: Changes) -> None:
        self._changes = changes
        changes.subjects[_KIND] = self

    def start(self, open_stream: PipeOpener) -> None:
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
            self._added = {name: self._resolved(x) for name, x in self._changed.items() if x}
            # Undo the contradicted changes first, so that the sidecars are reconciled only once.
            open_stream, self._open_stream = self._open_stream, None
            self._changes.configuration_changed()
            self._open_stream = open_stream
            if self._registrar:
                self._registrar.configure(self._registered_settings(), config.get(LinkSettings))
            self._reconcile()

        return commit

    # Called by Changes

    def configured_value(self, name: str) -> str:
        return self.configured[name].url if name in self.configured else ""

    def prepare_changes(self, values: Mapping[str, str | None]) -> Callable[[], None]:
        """Each value is an `UpstreamTable` as JSON, or "null" for a removal."""
        ((name, value),) = values.items()
        table = None if value is None else msgspec.json.decode(value, type=UpstreamTable | None)
        if table:
            self._check_addition(table)

        def commit() -> None:
            if value is None:
                self._changed.pop(name, None)
            else:
                self._changed[name] = table
            if table:
                self._added[name] = self._resolved(table)
            else:
                self._added.pop(name, None)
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
        except StartupError as problem:
            raise Failure.invalid(str(problem)) from None
        upstream = self._check_addition(table)
        await self._running_registrar().check_allowed(Address.parse(upstream.url))
        name = upstream.link.name
        if name in self.configured and name not in self._changed:
            raise _listed_already(name, self.configured[name])
        summary = f"the upstream {upstream.url} was added as {name}"
        await self._changes.make(_KIND, {name: Edit(msgspec.json.encode(table).decode(), summary)})
        assert self._sidecars is not None
        return await self._sidecars.settled(name)

    async def remove(self, request: RemoveUpstreamRequest) -> UpstreamStatus:
        desired = self._desired()
        name = request.url if request.url in desired else _name_by_url(request.url, desired)
        removal = Edit(
            "null" if name in self.configured else None, f"the upstream {name} was removed"
        )
        await self._changes.make(_KIND, {name: removal})
        if request.wait and self._sidecars:
            await self._sidecars.drained(name)
        return UpstreamStatus(url=desired[name].url, engine=name, state="draining")

    def _check_addition(self, table: UpstreamTable) -> ResolvedUpstream:
        if not self.may_change:
            raise Failure.invalid("--allow-register is not set")
        try:
            (upstream,) = _resolve(self._config, [table]).values()
        except StartupError as problem:
            raise Failure.invalid(str(problem)) from None
        name = upstream.link.name
        for other, known in self._desired().items():
            if other != name and known.url == upstream.url:
                raise _listed_already(other, known)
        if name not in self._changed and len(self._changed) >= _MAX_ADDED:
            raise Failure.invalid(f"at most {_MAX_ADDED} upstreams can be added")
        return upstream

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
        kept = {name: x for name, x in self.configured.items() if name not in self._changed}
        return kept | self._added

    def _resolved(self, table: UpstreamTable) -> ResolvedUpstream:
        config = self._config
        return ResolvedUpstream.of(table, config.get(SidecarSettings), config.get(LinkSettings))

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


def _listed_already(name: str, upstream: ResolvedUpstream) -> Failure:
    return Failure.invalid(f"{upstream.url} is already an upstream, named {name!r}", "url")


def _name_by_url(url: str, desired: Mapping[str, ResolvedUpstream]) -> str:
    try:
        address = str(Address.parse(url))
        return next(name for name, upstream in desired.items() if upstream.url == address)
    except (StartupError, StopIteration):
        raise Failure(REASON_NOT_FOUND, "no upstream has that URL or name", "url") from None
