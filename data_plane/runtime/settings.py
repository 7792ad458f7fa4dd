"""The limits that every process has, and how settings are declared.

Each field of a settings struct is a flag, a TOKENPLANE_* variable and a key of the config file.
`Meta.description` is its help, and `extra={"secret": True}` hides its value.
"""

from typing import Annotated

from msgspec import Meta, Struct

SECRET = {"secret": True}


class ProcessSettings(Struct, frozen=True):
    """Limits of every process."""

    max_body_bytes: Annotated[
        int, Meta(ge=1024, le=512 << 20, description="the largest request, in bytes")
    ] = 64 << 20
    max_buffered_bytes: Annotated[
        int,
        Meta(
            ge=0,
            description="the memory for all requests and their unsent replies, in bytes "
            "(default: 256 MiB, or four times --max-body-bytes if that is more)",
        ),
    ] = 0
    timeout_graceful_shutdown: Annotated[
        float, Meta(ge=0, description="seconds that running requests get to end after SIGTERM")
    ] = 30.0
