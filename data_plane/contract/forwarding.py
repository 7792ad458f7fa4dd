"""Decides which client headers --forward-header may pass on to engines."""

import re
from collections.abc import Iterable

from data_plane.contract.failure import StartupError
from data_plane.contract.steering import RANK_HEADER

# Headers that frame the request, carry credentials, or are set by the sidecar.
_RESERVED = re.compile(
    r"host|connection|keep-alive|upgrade|te|trailer|expect|transfer-encoding|accept-encoding"
    rf"|content-.*|proxy-.*|grpc-.*|authorization|x-api-key|x-request-id|trace(parent|state)"
    rf"|{RANK_HEADER}"
)
_NAME = re.compile(r"[a-z0-9_.-]{1,100}")


def may_be_forwarded(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _RESERVED.fullmatch(name)


def forwarded_names(given: Iterable[str]) -> frozenset[str]:
    """Parse --forward-header values into lowercase names. Raises StartupError."""
    names = frozenset(name.strip().lower() for each in given for name in each.split(","))
    for name in names:
        if not may_be_forwarded(name):
            why = "is reserved by Tokenplane" if _NAME.fullmatch(name) else "has an invalid name"
            raise StartupError(f"--forward-header: the header {name!r} {why}; leave it out")
    return names
