"""An upstream with all of its settings filled in."""

import os
from collections.abc import Iterable
from typing import NamedTuple, Self

from msgspec.structs import replace

from data_plane.contract.names import OUTSIDE
from data_plane.sdk.settings import LIVE_LINK_KEYS, LinkSettings
from data_plane.sidecar.address import Address
from data_plane.sidecar.settings import (
    KEY_VARIABLE,
    LIVE_SIDECAR_KEYS,
    NO_KEY,
    SidecarSettings,
    UpstreamTable,
)


class Listing(NamedTuple):
    url: str
    settings: SidecarSettings
    #: Its `name` is always set.
    link: LinkSettings

    @classmethod
    def of(cls, table: UpstreamTable, settings: SidecarSettings, link: LinkSettings) -> Self:
        """Raises StartupError."""
        address = Address.parse(table.url)
        if table.dialect == OUTSIDE:  # The fleet's keys and certificates are not for it.
            settings = SidecarSettings(connect_timeout=settings.connect_timeout)
            link = LinkSettings(state_dir=link.state_dir)
        if table.key is not None:
            settings = replace(
                settings, upstream_api_key=table.key or NO_KEY, upstream_admin_key=""
            )
        link = replace(
            link,
            name=table.name or address.engine_name,
            role=table.role,
            capacity=table.capacity or link.capacity,
            served_model_name=table.served_model_name,
        )
        return cls(str(address), replace(settings, dialect=table.dialect or settings.dialect), link)

    def can_become(self, other: Self) -> bool:
        """Whether its sidecar can change to `other` while it runs."""
        settings = replace(
            self.settings, **{x: getattr(other.settings, x) for x in LIVE_SIDECAR_KEYS}
        )
        link = replace(self.link, **{x: getattr(other.link, x) for x in LIVE_LINK_KEYS})
        is_renamed = (
            settings.dialect == OUTSIDE and link.served_model_name != self.link.served_model_name
        )
        return (self.url, settings, link) == other and not is_renamed


def borrowed_key_warning(listings: Iterable[Listing]) -> str:
    """The variable may have been set for another program, and hold a key that is worth money."""
    urls = [each.url for each in listings if not each.settings.upstream_api_key]
    if not (urls and os.environ.get(KEY_VARIABLE, "").strip()):
        return ""
    named = ", ".join(urls[:5]) + (f" and {len(urls) - 5} more" if len(urls) > 5 else "")
    remedy = "to keep it from them, unset it or give --upstream-api-key"
    return f"{KEY_VARIABLE} is set, and will be sent to {named}; {remedy}"
