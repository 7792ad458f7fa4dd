"""An upstream's complete settings: its own table merged with the general settings."""

import os
from typing import NamedTuple, Self

from msgspec.structs import replace

from data_plane.contract.failure import StartupError
from data_plane.contract.names import OUTSIDE
from data_plane.runtime.options import reloadable_keys
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.settings import SidecarSettings, UpstreamTable
from data_plane.sidecar.upstream.address import Address


class ResolvedUpstream(NamedTuple):
    url: str
    settings: SidecarSettings
    #: `link.name` is always set.
    link: LinkSettings

    @classmethod
    def of(cls, table: UpstreamTable, settings: SidecarSettings, link: LinkSettings) -> Self:
        """Raises StartupError."""
        address = Address.parse(table.url)
        if table.dialect == OUTSIDE:  # Never send the fleet's keys or certificates to it.
            settings = SidecarSettings(connect_timeout=settings.connect_timeout)
            link = LinkSettings(state_dir=link.state_dir)
        if (key := _key_of(table)) is not None:
            settings = replace(settings, upstream_api_key=key, upstream_admin_key="")
        link = replace(
            link,
            name=table.name or address.engine_name,
            role=table.role,
            capacity=table.capacity or link.capacity,
            served_model_name=table.served_model_name,
        )
        return cls(str(address), replace(settings, dialect=table.dialect or settings.dialect), link)

    def can_become(self, other: Self) -> bool:
        """Whether a running sidecar can switch to `other` without a restart."""
        settings = replace(
            self.settings,
            **{x: getattr(other.settings, x) for x in reloadable_keys(SidecarSettings)},
        )
        link = replace(
            self.link, **{x: getattr(other.link, x) for x in reloadable_keys(LinkSettings)}
        )
        is_renamed = (
            settings.dialect == OUTSIDE and link.served_model_name != self.link.served_model_name
        )
        return (self.url, settings, link) == other and not is_renamed


def _key_of(table: UpstreamTable) -> str | None:
    if not table.key_env:
        return table.key
    if key := os.environ.get(table.key_env, "").strip():
        return key
    # The message omits the variable's name, in case the key itself was written there.
    raise StartupError(f"the variable in key_env of {Address.parse(table.url)} is not set")
