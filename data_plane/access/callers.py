"""Parses the --api-key and team settings into callers, each with its limits and permissions."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from data_plane.access.settings import MAX_LIMIT, AccessSettings, SubjectSettings, TeamSettings
from data_plane.contract.failure import StartupError
from data_plane.contract.steering import PRIORITIES
from data_plane.runtime.options import suggestion
from tokenplane.v1.request_pb2 import PRIORITY_UNSPECIFIED, Priority

LIMITS = (
    "max_concurrency",
    "requests_per_minute",
    "tokens_per_minute",
    "tokens_per_day",
    "tokens_per_month",
)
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


#: Whom tokens are charged to: a kind, as in `Limits`, and a name that survives config edits.
Account = tuple[str, str]


class Limits(NamedTuple):
    """The rate limits of a team, an API key or a JWT subject. 0 means unlimited."""

    #: "team", "key" or "subject"
    kind: str
    name: str
    max_concurrency: int = 0
    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    tokens_per_day: int = 0
    tokens_per_month: int = 0
    #: See `Caller.stable_id`.
    stable_id: str = ""

    @property
    def account(self) -> Account:
        return self.kind, self.stable_id or self.name


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of an API key or JWT. A key without a team forms a team, named after the key."""

    name: str
    team: str
    priority: Priority.ValueType = PRIORITY_UNSPECIFIED
    # The team's limits, then the key's own. Entries that limit nothing are omitted.
    limits: tuple[Limits, ...] = ()
    # The model names that the caller may request, or None for all.
    models: frozenset[str] | None = None
    weight: float = 1.0
    has_private_cache: bool = True
    # Identifies an unnamed key, whose default name is its position in the list and so changes
    # when another key is removed.
    stable_id: str = ""
    # The `stable_id` of a key without a team, which replaces the team name as `owner`.
    stable_owner: str = ""
    # "key", or "subject" for a JWT.
    kind: str = "key"
    cached_token_weight: float = 1.0
    max_limit_wait: float = 0.0

    @property
    def owner(self) -> str:
        """The team, as the owner of stored responses and of usage."""
        return self.stable_owner or self.team

    @property
    def account(self) -> Account:
        """The key's or subject's own account, which it keeps when it moves to another team."""
        return self.kind, self.stable_id or self.name


ANONYMOUS = Caller("anonymous", "anonymous", has_private_cache=False)


class Key(NamedTuple):
    # Empty if only the key's hash is configured.
    secret: str
    digest: bytes
    caller: Caller


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def key_id(digest: bytes) -> str:
    """A public identifier for the key with this hash, which does not depend on the key's name."""
    return f"key-{hashlib.sha256(digest).hexdigest()[:16]}"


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


def key_caller(
    name: str, fields: Mapping[str, str], teams: Mapping[str, TeamSettings], stable_id: str = ""
) -> Caller:
    """The caller for a key, whose fields may be team, priority and limits. Raises ValueError."""
    priority = PRIORITIES.get(fields.get("priority", "normal"))
    if priority is None:
        raise ValueError("priority must be low, normal or high")
    for limit in LIMITS:
        if not fields.get(limit, "0").isdecimal():
            raise ValueError(f"{limit} and the other limits must be whole numbers")
    given = {limit: min(int(fields[limit]), MAX_LIMIT) for limit in LIMITS if limit in fields}
    if "team" not in fields:
        if name in teams:
            raise ValueError("it has a team's name but is in no team; set its team, or rename it")
        limits = _nonzero(_own_limits("key", name, stable_id, given, None))
        return Caller(name, name, priority, limits, stable_id=stable_id, stable_owner=stable_id)
    if (team := teams.get(fields["team"])) is None:
        hint = suggestion(fields["team"], teams) or "; add a [[team]] of that name"
        raise ValueError(f"its team does not exist{hint}")
    own = _own_limits("key", name, stable_id, given, team)
    return _member(team, own, priority if "priority" in fields else PRIORITIES[team.priority])


def subject_caller(name: str, team: TeamSettings, subject: SubjectSettings | None) -> Caller:
    """The caller for a JWT. `subject` is the [[subject]] table of that name, if there is one."""
    given = {x: n for x in LIMITS if subject and (n := getattr(subject, x)) is not None}
    return _member(team, _own_limits("subject", name, "", given, team), PRIORITIES[team.priority])


def _own_limits(
    kind: str, name: str, stable_id: str, given: Mapping[str, int], team: TeamSettings | None
) -> Limits:
    values = {x: getattr(team, f"per_key_{x}") for x in LIMITS} if team else {}
    return Limits(kind, name, stable_id=stable_id, **{**values, **given})


def _member(team: TeamSettings, own: Limits, priority: Priority.ValueType) -> Caller:
    shared = Limits("team", team.name, *(getattr(team, limit) for limit in LIMITS))
    return Caller(
        own.name,
        team.name,
        min(priority, PRIORITIES[team.priority]),
        _nonzero(shared, own),
        None if team.models is None else frozenset(team.models),
        team.weight,
        team.private_cache,
        stable_id=own.stable_id,
        kind=own.kind,
        cached_token_weight=team.cached_token_weight,
        max_limit_wait=team.max_limit_wait,
    )


def _read_key(fields: dict[str, str], default_name: str, teams: dict[str, TeamSettings]) -> Key:
    secret, digest = _secret_of(fields)
    stable_id = "" if fields.get("name") else key_id(digest)
    caller = key_caller(fields.get("name") or default_name, fields, teams, stable_id)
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
    return tuple(each for each in limits if any(each[2 : 2 + len(LIMITS)]))
