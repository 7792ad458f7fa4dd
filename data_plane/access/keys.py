"""Who may call: client keys, and the secrets of engines and admins."""

import hashlib
import hmac
import ipaddress
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Self

from data_plane.access.callers import ANONYMOUS, Caller, digest_of, read_keys
from data_plane.access.encryption import Cipher, Keyring
from data_plane.access.generated import find_generated, with_generated_secrets
from data_plane.access.settings import AccessSettings
from data_plane.access.tls import load_certificates
from data_plane.contract.failure import Failure, StartupError
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED

# Engines see signatures, and must not be able to try many guesses at the secret behind them.
_STRETCHING_ROUNDS = 50_000


class Access:
    """A process's secrets and certificates. A kind of caller for which none is set is let in."""

    def __init__(self, settings: AccessSettings | None = None, *, generate: bool = False) -> None:
        """`generate` creates the secrets that client keys require. Raises StartupError."""
        self._explicit = settings = settings or AccessSettings()
        self.settings = settings = with_generated_secrets(settings) if generate else settings
        self.certificates = load_certificates(settings)
        #: Called after `adopt`.
        self.on_change: list[Callable[[], None]] = []
        self._keyring = Keyring(settings)
        keys = read_keys(settings)
        self._callers = {key.digest: key.caller for key in keys}
        self._private_owners = {x.caller.owner for x in keys if x.caller.has_private_cache}
        plain = [key for key in keys if key.secret]
        #: The key that a facade shows for its own calls: if it can be, one that sees all models.
        self.own_key = min(plain, key=lambda x: x.caller.models is not None).secret if plain else ""
        own = [secret for secret in (settings.engine_secret, settings.admin_secret) if secret]
        secrets = [key.secret for key in plain] + own
        if not all(secret.isascii() and secret.isprintable() for secret in secrets):
            raise StartupError("a secret has a line break or a non-ASCII character; remove it")
        if any(secret != secret.strip() for secret in secrets):
            raise StartupError("a secret begins or ends with a space; remove it")
        if len({*self._callers, *map(digest_of, own)}) < len(keys) + len(own):
            raise StartupError(
                "give each --api-key, --engine-secret and --admin-secret its own value"
            )

    def adopt(self, newer: Self) -> None:
        """Change to other secrets and certificates. Calls and links that are open stay so."""
        newer.on_change = self.on_change
        self.__dict__ = dict(newer.__dict__)
        for callback in self.on_change:
            callback()

    def client(self, secret: str) -> Caller:
        if not self._callers:
            return ANONYMOUS
        # The time of a lookup depends only on the hash, which says nothing of any key.
        for shown in secrets_in(secret):
            if caller := self._callers.get(digest_of(shown)):
                return caller
        raise _refusal("API key", secret)

    def has_other_private_team(self, caller: Caller) -> bool:
        """Whether a hit in a shared prefix cache could reveal a prompt that is to stay private."""
        return any(owner != caller.owner for owner in self._private_owners)

    def engine(self, secret: str) -> None:
        if not _opens(self.settings.engine_secret, secret):
            raise _refusal("engine secret", secret)

    def admin(self, secret: str) -> None:
        if not self.is_admin(secret):
            raise _refusal("admin secret", secret)

    def is_admin(self, secret: str) -> bool:
        return _opens(self.settings.admin_secret, secret)

    def facade(self, secret: str) -> Caller:
        """For the calls that a facade makes on its own behalf. It may have only hashes of keys."""
        if self.is_admin(secret) if self.settings.admin_secret else not (secret or self.own_key):
            return ANONYMOUS
        return self.client(secret)

    @property
    def facades_secret(self) -> str:
        """What `facade` lets in."""
        return both(self.own_key, self.settings.admin_secret)

    def sign(self, *words: str) -> bytes:
        """The same on every replica, and known only to those who have the admin secret."""
        return hmac.digest(self._signing_key, "\0".join(words).encode(errors="replace"), "sha256")

    @cached_property
    def _signing_key(self) -> bytes:
        secret = self.settings.admin_secret.encode()
        return secret and hashlib.pbkdf2_hmac("sha256", secret, b"tokenplane", _STRETCHING_ROUNDS)

    def cipher(self, secret: str) -> Cipher:
        """Return the cipher for one request that carries this client key."""
        return Cipher(self._keyring, self.client(secret))

    def require(self, host: str, *names: str) -> None:
        """Refuse to listen on `host` beyond loopback unless the named settings are set.

        A generated secret does not count, since processes on other machines cannot read it.
        """
        missing = [name for name in names if not getattr(self._explicit, name)]
        if missing and not self.settings.insecure and not is_loopback(host):
            flags = ", ".join("--" + name.replace("_", "-") for name in missing)
            raise StartupError(
                f"listening on {host} would let strangers in; set {flags}, or give --insecure"
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_local(address: str) -> bool:
    """Whether a gRPC address, HOST:PORT or unix:PATH, is on this machine."""
    return address.startswith("unix:") or is_loopback(address.strip().rpartition(":")[0])


def local_secret(name: str, address: str, state_dir: str) -> str:
    """Return the generated secret to send to `address`. It never leaves this machine."""
    return find_generated(name, state_dir) if is_local(address) else ""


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
    """The gRPC metadata that shows a secret. gRPC refuses some text, and no secret is like that."""
    shown = [each for each in secrets_in(secret) if each and each.isascii() and each.isprintable()]
    if not shown:
        return ()
    return ("authorization", f"Bearer {shown[0]}"), *(("x-api-key", other) for other in shown[1:])


def _opens(expected: str, shown: str) -> bool:
    digests = map(digest_of, secrets_in(shown))
    return not expected or any(hmac.compare_digest(digest_of(expected), each) for each in digests)


def _refusal(what: str, shown: str) -> Failure:
    problem = f"wrong {what}" if shown else f"no {what}"
    return Failure(REASON_UNAUTHENTICATED, f"{problem}; send it as 'Authorization: Bearer ...'")
