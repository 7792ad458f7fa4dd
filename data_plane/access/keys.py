"""Authenticates clients by API key, and engines and admins by their shared secrets."""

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

# Engines see signatures, so the admin secret is stretched to resist offline guessing.
_STRETCHING_ROUNDS = 50_000


class Access:
    """A process's secrets and certificates.

    `client`, `engine`, `admin` and `facade` each authenticate one kind of caller, and raise Failure
    if the credential is wrong. A kind for which no secret is configured is not authenticated.
    """

    def __init__(self, settings: AccessSettings | None = None, *, generate: bool = False) -> None:
        """`generate` creates the secrets that API keys require. Raises StartupError."""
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
        # The API key that a facade sends for its own calls, preferably one that sees all models.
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
        """Switch to reloaded secrets and certificates. Open calls and links are not affected."""
        newer.on_change = self.on_change
        self.__dict__ = dict(newer.__dict__)
        for callback in self.on_change:
            callback()

    def client(self, secret: str) -> Caller:
        if not self._callers:
            return ANONYMOUS
        # Lookup time depends only on the hash, so it leaks nothing about the keys.
        for presented in secrets_in(secret):
            if caller := self._callers.get(digest_of(presented)):
                return caller
        raise _unauthenticated("API key", secret)

    def has_other_private_team(self, caller: Caller) -> bool:
        """Whether a hit in a shared prefix cache could reveal a prompt that is to stay private."""
        return any(owner != caller.owner for owner in self._private_owners)

    def engine(self, secret: str) -> None:
        if not _matches(self.settings.engine_secret, secret):
            raise _unauthenticated("engine secret", secret)

    def admin(self, secret: str) -> None:
        if not self.is_admin(secret):
            raise _unauthenticated("admin secret", secret)

    def is_admin(self, secret: str) -> bool:
        return _matches(self.settings.admin_secret, secret)

    def facade(self, secret: str) -> Caller:
        """Authenticate a call that a facade makes on its own behalf.

        The admin secret is accepted too, because a facade may know only the hashes of the API keys.
        """
        if self.is_admin(secret) if self.settings.admin_secret else not (secret or self.own_key):
            return ANONYMOUS
        return self.client(secret)

    @property
    def facade_credential(self) -> str:
        """The credential that a facade sends for its own calls, which `facade` accepts."""
        return join_secrets(self.own_key, self.settings.admin_secret)

    def sign(self, *words: str) -> bytes:
        """Return an HMAC keyed by the admin secret, so that it is the same on every replica."""
        return hmac.digest(self._signing_key, "\0".join(words).encode(errors="replace"), "sha256")

    @cached_property
    def _signing_key(self) -> bytes:
        secret = self.settings.admin_secret.encode()
        return secret and hashlib.pbkdf2_hmac("sha256", secret, b"tokenplane", _STRETCHING_ROUNDS)

    def cipher(self, secret: str) -> Cipher:
        """Return the cipher for one request that carries this API key."""
        return Cipher(self._keyring, self.client(secret))

    def require(self, host: str, *names: str) -> None:
        """Refuse to listen on `host` beyond loopback unless the named settings are set.

        A generated secret does not count, since processes on other machines cannot read it.
        """
        missing = [name for name in names if not getattr(self._explicit, name)]
        if missing and not self.settings.insecure and not is_loopback(host):
            flags = ", ".join("--" + name.replace("_", "-") for name in missing)
            raise StartupError(
                f"listening on {host} would allow unauthenticated access; "
                f"set {flags}, or give --insecure"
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


def credential_of(authorization: str, api_key: str) -> str:
    """Extract the credential from the Authorization and X-Api-Key header values.

    Anthropic's clients may send both headers, with a placeholder in one. Since either may be the
    real key, both are returned, separated by a newline. A valid secret never contains one.
    """
    scheme, _, secret = authorization.partition(" ")
    return join_secrets(secret.strip() if scheme.lower() == "bearer" else "", api_key)


def join_secrets(first: str, second: str) -> str:
    return f"{first}\n{second}" if first and second else first or second


def secrets_in(presented: str) -> list[str]:
    """Split a credential into its candidate secrets. The inverse of `join_secrets`."""
    return presented.split("\n", 1)


def secret_in(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    values = dict(metadata or ())
    return credential_of(str(values.get("authorization", "")), str(values.get("x-api-key", "")))


def bearer(secret: str) -> tuple[tuple[str, str], ...]:
    """Return gRPC metadata that carries a credential.

    Candidates that gRPC would reject as metadata are dropped, since they cannot be valid secrets.
    """
    presented = [
        each for each in secrets_in(secret) if each and each.isascii() and each.isprintable()
    ]
    if not presented:
        return ()
    return ("authorization", f"Bearer {presented[0]}"), *(
        ("x-api-key", other) for other in presented[1:]
    )


def _matches(expected: str, presented: str) -> bool:
    digests = map(digest_of, secrets_in(presented))
    return not expected or any(hmac.compare_digest(digest_of(expected), each) for each in digests)


def _unauthenticated(what: str, presented: str) -> Failure:
    problem = f"wrong {what}" if presented else f"no {what}"
    return Failure(REASON_UNAUTHENTICATED, f"{problem}; send it as 'Authorization: Bearer ...'")
