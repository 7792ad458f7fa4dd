"""Settings for running several replicas: the shared store and peer discovery."""

from typing import Annotated

from msgspec import Meta, Struct


class SharingSettings(Struct, frozen=True):
    """Several replicas."""

    store: Annotated[
        str,
        Meta(
            description="Valkey or Redis, as redis://HOST:PORT, rediss:// or unix://PATH, through "
            "which replicas share limits, usage and stored responses"
        ),
    ] = ""
    peer: Annotated[
        tuple[str, ...],
        Meta(
            description="HOST:PORT of other replicas; needed only if they share no engine, "
            "facade or store with this one"
        ),
    ] = ()
    advertise_address: Annotated[
        str,
        Meta(
            description="HOST:PORT at which other replicas reach this one "
            "(default: the gRPC address, or this machine's if that is 0.0.0.0)"
        ),
    ] = ""

    def __post_init__(self) -> None:
        if self.store and not self.store.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("--store must begin with redis://, rediss:// or unix://")
