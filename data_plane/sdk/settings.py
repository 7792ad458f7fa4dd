"""Settings common to all engines. They override the engine's own profile."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from data_plane.runtime.settings import RELOADABLE


class LinkSettings(Struct, frozen=True):
    """How an engine joins the fleet."""

    control_plane: Annotated[
        tuple[str, ...],
        Meta(description="HOST:PORT or unix:PATH; each address of a DNS name is a replica"),
    ] = ("127.0.0.1:50051",)
    name: Annotated[
        str, Meta(max_length=200, description="the engine's name (default: one unique to it)")
    ] = ""
    role: Annotated[
        Literal["", "mixed", "prefill", "decode"],
        Meta(description="the engine's prefill/decode role (default: mixed)"),
    ] = ""
    capacity: Annotated[
        int,
        Meta(
            ge=0, le=1_000_000, description="concurrent requests (default: the engine's own limit)"
        ),
        RELOADABLE,
    ] = 0
    kv_memory_tokens: Annotated[
        int,
        Meta(
            ge=0,
            le=10**12,
            description="tokens in the KV memory of each rank (default: what the engine reports)",
        ),
        RELOADABLE,
    ] = 0
    weights_version: Annotated[
        str,
        Meta(
            description="declares that engines with this value have the same weights, so they "
            "can pair up and continue each other (default: derived from what the engine reports)"
        ),
    ] = ""
    kv_group: Annotated[
        str, Meta(description="prefill and decode engines pair up only within a group"), RELOADABLE
    ] = ""
    served_model_name: Annotated[
        tuple[str, ...],
        Meta(description="a model's public name: PUBLIC=LOCAL, or PUBLIC for the first model"),
        RELOADABLE,
    ] = ()
    state_dir: Annotated[
        str,
        Meta(
            description="where a drain, a weights version and generated secrets are persisted "
            "(default: $XDG_STATE_HOME/tokenplane)"
        ),
    ] = ""
