"""Parses the --api-key and team settings into callers, each with its limits and permissions."""

import hashlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from data_plane.access.settings import MAX_LIMIT, AccessSettings, TeamSettings
from data_plane.contract.failure import StartupError
from data_plane.contract.steering import PRIORITIES
from data_plane.runtime.options import suggestion
from tokenplane.v1.request_pb2 import PRIORITY_UNSPECIFIED, Priority

LIMITS = ("max_concurrency", "requests_per_minute", "tokens_per_minute", "tokens_per_day")
# An --api-key that starts with one of these and "=" is a list of fields, even without a comma.
_LEADING_FIELDS = (
    "name",
    "key",
    "key_sha256",
    "priority",
    "max_concurrency",
    "requests_per_minute",
)
KEY_FIELDS = tuple(dict.fromkeys((*_LEADING_FIELDS, "team", *LIMITS)))


class Limits(NamedTuple):
    """The rate limits of a team or an API key. 0 means unlimited."""

    #: "team" or "key"
    kind: str
    name: str
    max_concurrency: int = 0
    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    tokens_per_day: int = 0


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of an API key. A key without a team forms its own team, named after the key."""

    name: str
    team: str
    priority: Priority.ValueType = PRIORITY_UNSPECIFIED
    # The team's limits, then the key's own. Entries that limit nothing are omitted.
    limits: tuple[Limits, ...] = ()
    # The model names that the caller may request, or None for all.
    models: frozenset[str] | None = None
    weight: float = 1.0
    has_private_cache: bool = True
    # Overrides the team name as the owner of stored responses. An unnamed key needs this, because
    # its default name is its position in the list, which changes when another key is removed.
    stable_owner: str = ""

    @property
    def owner(self) -> str:
        return self.stable_owner or self.team


ANONYMOUS = Caller("anonymous", "anonymous", has_private_cache=False)


class Key(NamedTuple):
    # Empty if only the key's hash is configured.
    secret: str
    digest: bytes
    caller: Caller


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def read_keys(settings: AccessSettings) -> list[Key]:
    """Parse the configured API keys. Raises StartupError.

    Error messages never quote a key's specification, because any part of it may be the secret.
    """
    teams, keys = {team.name: team for team in settings.team}, []
    for number, spec in enumerate(settings.api_key, 1):
        try:
            keys.append(_read_key(fields_of(spec), f"key{number}", teams))
        except ValueError as problem:
            raise StartupError(f"--api-key number {number}: {problem}") from None
    if len({key.caller.name for key in keys}) < len(keys):
        raise StartupError("give each --api-key its own name")
    if teams and not keys:
        raise StartupError("there are teams, but no key is in one; `tokenplane key` makes a key")
    return keys


def fields_of(spec: str) -> dict[str, str]:
    if not ("," in spec or spec.startswith(tuple(f"{name}=" for name in _LEADING_FIELDS))):
        return {"key": spec}
    pairs = (part.partition("=") for part in spec.split(","))
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    if not fields.keys() <= set(KEY_FIELDS):
        raise ValueError(
            f"write NAME=VALUE pairs with commas between, from: {', '.join(KEY_FIELDS)}"
        )
    return fields


def _read_key(fields: dict[str, str], default_name: str, teams: dict[str, TeamSettings]) -> Key:
    secret, digest = _secret_of(fields)
    name = fields.get("name") or default_name
    priority = PRIORITIES.get(fields.get("priority", "normal"))
    if priority is None:
        raise ValueError("priority must be low, normal or high")
    for limit in LIMITS:
        if not fields.get(limit, "0").isdecimal():
            raise ValueError(f"{limit} and the other limits must be whole numbers")
    own = Limits("key", name, *(min(int(fields.get(limit, "0")), MAX_LIMIT) for limit in LIMITS))
    if "team" not in fields:
        if name in teams:
            raise ValueError("it has a team's name but is in no team; set its team, or rename it")
        owner = "" if fields.get("name") else f"key-{hashlib.sha256(digest).hexdigest()[:16]}"
        return Key(secret, digest, Caller(name, name, priority, _nonzero(own), stable_owner=owner))
    if (team := teams.get(fields["team"])) is None:
        hint = suggestion(fields["team"], teams) or "; add a [[team]] of that name"
        raise ValueError(f"its team does not exist{hint}")
    if own.tokens_per_minute or own.tokens_per_day:
        raise ValueError("tokens are charged to its team; set the limits on tokens there")
    shared = Limits("team", team.name, *(getattr(team, limit) for limit in LIMITS))
    highest = PRIORITIES[team.priority]
    caller = Caller(
        name,
        team.name,
        min(priority, highest) if "priority" in fields else highest,
        _nonzero(shared, own),
        None if team.models is None else frozenset(team.models),
        team.weight,
        team.private_cache,
    )
    return Key(secret, digest, caller)


def _secret_of(fields: dict[str, str]) -> tuple[str, bytes]:
    if "key_sha256" not in fields:
        if not fields.get("key"):
            raise ValueError("the key is empty")
        return fields["key"], digest_of(fields["key"])
    if "key" in fields:
        raise ValueError("give either key or key_sha256")
    if not re.fullmatch("[0-9a-fA-F]{64}", fields["key_sha256"]):
        raise ValueError("key_sha256 must have 64 hexadecimal digits; `tokenplane key` makes one")
    if (digest := bytes.fromhex(fields["key_sha256"])) == digest_of(""):
        raise ValueError("key_sha256 is the hash of an empty key")
    return "", digest


def _nonzero(*limits: Limits) -> tuple[Limits, ...]:
    return tuple(each for each in limits if any(each[2:]))
