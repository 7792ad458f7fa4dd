"""The arguments of `tokenplane keys`."""

from typing import Annotated

from msgspec import Meta, Struct

from data_plane.access.settings import MAX_LIMIT
from tokenplane.config.settings import POSITIONAL

_FLAG_ONLY = {"flag_only": True}


def _limit(what: str) -> Meta:
    return Meta(
        description=f"its limit on {what} (default: its team's per_key_ value)", extra=_FLAG_ONLY
    )


_Count = Annotated[int, Meta(ge=0, le=MAX_LIMIT)]


class KeyNameSettings(Struct, frozen=True):
    """The API key."""

    key_name: Annotated[str, Meta(description="its name in logs and lists", extra=POSITIONAL)]


class ExpirySettings(Struct, frozen=True):
    """When the key stops working."""

    expires: Annotated[
        str,
        Meta(
            description="a duration such as 12h or 90d, or an ISO 8601 date or time (UTC)",
            extra=_FLAG_ONLY,
        ),
    ] = ""


class NewKeySettings(Struct, frozen=True):
    """The key's team and its own limits. A limit of 0 means unlimited."""

    team: Annotated[
        str, Meta(description="its team (default: the key is its own team)", extra=_FLAG_ONLY)
    ] = ""
    max_concurrency: Annotated[_Count | None, _limit("concurrent requests")] = None
    requests_per_minute: Annotated[_Count | None, _limit("requests per minute")] = None
    tokens_per_minute: Annotated[_Count | None, _limit("tokens per minute")] = None
    tokens_per_day: Annotated[_Count | None, _limit("tokens per UTC day")] = None
    tokens_per_month: Annotated[_Count | None, _limit("tokens per UTC month")] = None
