"""Who may call: client keys, and the secrets of engines and admins."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass

from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.steering import PRIORITIES
from tokenplane.v1 import request_pb2
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED
from tokenplane.v1.request_pb2 import Priority

_KEY_FIELDS = ("name", "key", "priority", "max_concurrency", "requests_per_minute")


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of a client key. A limit of 0 is none."""

    name: str
    priority: Priority.ValueType = request_pb2.PRIORITY_UNSPECIFIED
    max_concurrency: int = 0
    requests_per_minute: int = 0


ANONYMOUS = Caller("anonymous")


class Access:
    """Checks secrets. A kind of caller for which none is set is let in."""

    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings
        keys = [_parse_key(spec, number) for number, spec in enumerate(settings.api_key, 1)]
        self._callers = [(_digest(secret), caller) for secret, caller in keys]
        self.first_key = keys[0][0] if keys else ""
        own = [secret for secret in (settings.engine_secret, settings.admin_secret) if secret]
        secrets = [secret for secret, _ in keys] + own
        if not all(secret.isascii() and secret.isprintable() for secret in secrets):
            raise StartupError("a secret has a line break or a non-ASCII character; remove it")
        if any(secret != secret.strip() for secret in secrets):
            raise StartupError("a secret begins or ends with a space; remove it")
        if len(set(secrets)) < len(secrets):
            raise StartupError(
                "give each --api-key, --engine-secret and --admin-secret its own value"
            )
        if len({caller.name for _, caller in keys}) < len(keys):
            raise StartupError("give each --api-key its own name")

    def client(self, secret: str) -> Caller:
        if not self._callers:
            return ANONYMOUS
        # Every key is compared, so the time says nothing about which one matched.
        found = [
            caller
            for shown in map(_digest, secrets_in(secret))
            for digest, caller in self._callers
            if hmac.compare_digest(digest, shown)
        ]
        if not found:
            raise _refusal("API key", secret)
        return found[0]

    def engine(self, secret: str) -> None:
        _check("engine secret", self._settings.engine_secret, secret)

    def admin(self, secret: str) -> None:
        _check("admin secret", self._settings.admin_secret, secret)

    def require(self, host: str, *names: str) -> None:
        """Refuse to listen on `host` beyond loopback unless the named settings are set."""
        missing = [name for name in names if not getattr(self._settings, name)]
        if missing and not self._settings.insecure and not is_loopback(host):
            flags = ", ".join("--" + name.replace("_", "-") for name in missing)
            raise StartupError(
                f"listening on {host} would let strangers in; set {flags}, or give --insecure"
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def shown_secret(authorization: str, api_key: str) -> str:
    """The secret in the values of the Authorization and X-Api-Key headers.

    Anthropic's clients may send both, with a placeholder in one. Then either may be the right one,
    and the two stand on a line each. No secret has a line break.
    """
    scheme, _, secret = authorization.partition(" ")
    return both(secret.strip() if scheme.lower() == "bearer" else "", api_key)


def both(first: str, second: str) -> str:
    return f"{first}\n{second}" if first and second else first or second


def secrets_in(shown: str) -> list[str]:
    """The reverse of `both`."""
    return shown.split("\n", 1)


def secret_in(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    values = dict(metadata or ())
    return shown_secret(str(values.get("authorization", "")), str(values.get("x-api-key", "")))


def bearer(secret: str) -> tuple[tuple[str, str], ...]:
    """The gRPC metadata that shows a secret."""
    first, *others = secrets_in(secret)
    shown = ("authorization", f"Bearer {first}"), *(("x-api-key", other) for other in others)
    return shown if secret else ()


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _check(what: str, expected: str, shown: str) -> None:
    digests = map(_digest, secrets_in(shown))
    if expected and not any(hmac.compare_digest(_digest(expected), each) for each in digests):
        raise _refusal(what, shown)


def _refusal(what: str, shown: str) -> Failure:
    problem = f"wrong {what}" if shown else f"no {what}"
    return Failure(REASON_UNAUTHENTICATED, f"{problem}; send it as 'Authorization: Bearer ...'")


def _parse_key(spec: str, number: int) -> tuple[str, Caller]:
    # No message quotes the spec: any part of it may be the secret.
    def wrong(problem: str) -> StartupError:
        return StartupError(f"--api-key number {number}: {problem}")

    fields = {"key": spec}
    if "," in spec or spec.startswith(tuple(f"{name}=" for name in _KEY_FIELDS)):
        pairs = (part.partition("=") for part in spec.split(","))
        fields = {name.strip(): value.strip() for name, _, value in pairs}
    if not fields.keys() <= set(_KEY_FIELDS):
        raise wrong(f"write NAME=VALUE pairs with commas between, from: {', '.join(_KEY_FIELDS)}")
    if not fields.get("key"):
        raise wrong("the key is empty")
    priority = PRIORITIES.get(fields.get("priority", "normal"))
    if priority is None:
        raise wrong("priority must be low, normal or high")
    limits = [fields.get(name, "0") for name in ("max_concurrency", "requests_per_minute")]
    if not all(limit.isdecimal() for limit in limits):
        raise wrong("max_concurrency and requests_per_minute must be whole numbers")
    return fields["key"], Caller(fields.get("name") or f"key{number}", priority, *map(int, limits))
