"""Limits that apply to every process, and the conventions for declaring settings.

Each field of a settings struct is a flag, a TOKENPLANE_* environment variable and a config file
key. `Meta.description` is its help text, and `extra={"secret": True}` hides its value. A
setting needs a restart unless its annotation includes `RELOADABLE`.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from data_plane.contract.names import MAX_NAME_CHARACTERS

SECRET = {"secret": True}
#: Marks a setting that a running process can change. Its owner must subscribe to the `Reloader`.
RELOADABLE = Meta(extra={"reloadable": True})


class ProcessSettings(Struct, frozen=True):
    """Limits that apply to every process."""

    max_body_bytes: Annotated[
        int, Meta(ge=1024, le=512 << 20, description="maximum request size, in bytes")
    ] = 64 << 20
    max_buffered_bytes: Annotated[
        int,
        Meta(
            ge=0,
            description="the memory for all requests and their unsent replies, in bytes "
            "(default: 256 MiB, or four times --max-body-bytes if that is more). "
            "A facade uses up to a quarter as much again to cache conversations",
        ),
    ] = 0
    timeout_graceful_shutdown: Annotated[
        float, Meta(ge=0, description="seconds that running requests get to finish after SIGTERM")
    ] = 30.0


def check_names(what: str, names: Iterable[str]) -> None:
    """Check that the names in a list of config tables are valid and unique. Raises ValueError."""
    for name, count in Counter(iter(names)).items():
        if not (
            0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name == name.strip()
        ):
            raise ValueError(
                f"a {what} needs a name of 1 to {MAX_NAME_CHARACTERS} printable characters, "
                f"with no space at either end, not {name[:MAX_NAME_CHARACTERS]!r}"
            )
        if count > 1:
            raise ValueError(f"the {what} {name!r} is defined twice; remove one")
