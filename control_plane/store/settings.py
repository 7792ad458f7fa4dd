"""Settings for the store, and for finding other replicas."""

import re
from typing import Annotated

from msgspec import Meta, Struct

_STORE = r"|memory|sqlite(:.+)?|(rediss?(\+sentinel)?|unix)://.*"


class SharingSettings(Struct, frozen=True):
    """The store and replicas."""

    store: Annotated[
        str,
        Meta(
            description="where state is kept: sqlite (in --state-dir), sqlite:FOLDER, memory, or "
            "a Valkey or Redis URL, which replicas share (default: sqlite)"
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
        if not re.fullmatch(_STORE, self.store):
            raise ValueError(
                "--store must be sqlite, sqlite:FOLDER or memory, or begin with redis://, "
                "rediss://, unix://, redis+sentinel:// or rediss+sentinel://"
            )
