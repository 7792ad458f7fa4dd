"""All dialects by name, and detection of the engine that listens at an address."""

from importlib import import_module
from typing import get_args

from data_plane.sidecar.engines import generic
from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.settings import DialectName
from data_plane.sidecar.upstream.client import Upstream
from data_plane.sidecar.upstream.replies import entries_of

# The names are listed in the settings, so that parsing flags does not import the HTTP client.
SPECS: dict[str, DialectSpec] = {
    name: generic.SPEC if name == generic.SPEC.name else import_module(f"{__package__}.{name}").SPEC
    for name in get_args(DialectName)
    if name
}


async def detect(upstream: Upstream) -> DialectSpec:
    """The dialect that --dialect names, or else the detected one. Raises Failure."""
    if name := upstream.settings.dialect:
        return SPECS[name]
    entries = entries_of(await upstream.find("/v1/models"), "data")
    # vLLM's Rust frontend reports the owner "vllm-frontend-rs".
    owners = {str(entry.get("owned_by")).lower().partition("-frontend")[0] for entry in entries}
    for spec in SPECS.values():
        if spec.discovery.owner and spec.discovery.owner in owners:
            return spec
    for spec in SPECS.values():
        if await spec.discovery.detect(upstream):
            return spec
    return generic.SPEC
