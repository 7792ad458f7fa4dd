"""Authenticates clients by API key, and engines and admins by their shared secrets."""

import hashlib
import hmac
import json
import logging
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Protocol, Self

from msgspec.structs import replace

from data_plane.access.addresses import is_loopback
from data_plane.access.callers import ANONYMOUS, Caller, digest_of, key_id, read_keys
from data_plane.access.encryption import Cipher, Keyring
from data_plane.access.generated import find_generated, with_generated_secrets
from data_plane.access.settings import AccessSettings
from data_plane.access.tls import load_certificates
from data_plane.contract.failure import Failure, StartupError
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED

# Engines see signatures, so the admin secret is stretched to resist offline guessing.
_STRETCHING_ROUNDS = 50_000
_DELEGATED_PREFIX, _DELEGATION_KEY = "tp-delegated-", os.urandom(32)
# The attributes of `Access` that do not come from the settings, and so outlast a reload.
_RUN_TIME_STATE = (
    "on_change",
    "on_first_issued_key",
    "directory",
    "version",
    "_has_issued_keys",
    "_issued_owners",
)

log = logging.getLogger("tokenplane.access")


class Directory(Protocol):
    """Identifies the holders of credentials that the settings do not list: issued keys and JWTs."""

    @property
    def requires_key(self) -> bool:
        """Whether clients need a key, even if this process's settings have none."""

    @property
    def may_wait(self) -> bool:
        """Whether `resolve` must be called before `find`."""

    async def resolve(self, credential: str) -> None:
        """Do the I/O that `find` needs for this credential. May raise Failure to refuse it."""

    def find(self, credential: str) -> Caller | None:
        """Return None for an unknown credential. Raises Failure for one that is not valid now."""

    def key(self, id: str) -> Caller | None:
        """Like `find`, for the issued key with this `key_id`."""

    def subject(self, name: str, team: str) -> Caller | None:
        """Like `find`, for a subject whose JWT was verified earlier."""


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
        #: Called after the settings or the generated secrets have changed.
        self.on_change: list[Callable[[], None]] = []
        self.on_first_issued_key: list[Callable[[], None]] = []
        self.directory: Directory | None = None
        #: Increases whenever a credential may have changed its holder or its validity.
        self.version = 0
        self._generates, self._has_issued_keys = generate, False
        # The `Caller.owner` of each issued key. Revoked keys count, since caches outlast them.
        self._issued_owners: set[str] = set()
        self.teams = {team.name: team for team in settings.team}
        self._keyring = Keyring(settings)
        keys = read_keys(settings)
        self._callers = {key.digest: key.caller for key in keys}
        self.key_names = {key.caller.name for key in keys}
        self._private_owners = {x.caller.owner for x in keys if x.caller.has_private_cache}
        self._private_owners |= {x.name for x in settings.team if settings.oidc and x.private_cache}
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
        self.__dict__ = newer.__dict__ | {name: self.__dict__[name] for name in _RUN_TIME_STATE}
        for owner in self._issued_owners:
            self._note_private(owner)
        if self._has_issued_keys:
            self._generate_secrets()
        self._changed()

    @property
    def requires_key(self) -> bool:
        is_required = self.directory is not None and self.directory.requires_key
        return is_required or self._has_issued_keys or self.settings.requires_key

    def prepare_secrets(self) -> AccessSettings:
        """Return the settings with the secrets that issued keys require. Raises StartupError."""
        if not self._generates:
            return self.settings
        return with_generated_secrets(self.settings, has_issued_keys=True)

    def require_keys(self) -> None:
        """Close an open router because a key was issued. It stays closed if all are revoked."""
        if not self._has_issued_keys:
            self._has_issued_keys = True
            self._generate_secrets()
            self._changed()
            for callback in self.on_first_issued_key:
                callback()

    def add_owner(self, owner: str) -> None:
        """Note the team of an issued key, or the `key_id` of one that has no team."""
        self._issued_owners.add(owner)
        self._note_private(owner)

    def _note_private(self, owner: str) -> None:
        if owner not in self.teams or self.teams[owner].private_cache:
            self._private_owners.add(owner)

    def _generate_secrets(self) -> None:
        try:
            settings = self.prepare_secrets()
        except StartupError as problem:
            log.error("admin calls or new engines will be refused: %s", problem)
            settings = replace(
                self.settings,
                admin_secret=self.settings.admin_secret or os.urandom(32).hex(),
                engine_secret=self.settings.engine_secret or os.urandom(32).hex(),
            )
        if settings != self.settings:
            self.settings, self._keyring = settings, Keyring(settings)
            self.__dict__.pop("_signing_key", None)

    def _changed(self) -> None:
        self.version += 1
        for callback in self.on_change:
            callback()

    @property
    def may_wait(self) -> bool:
        """Whether `resolve` has anything to do. Checking this is cheaper than awaiting that."""
        return self.directory is not None and self.directory.may_wait

    async def resolve(self, secret: str) -> None:
        """Do any I/O that `client` needs for this credential. May raise Failure to refuse it."""
        if self.directory is None or not self.may_wait or self.configured(secret):
            return
        own = self.settings.admin_secret, self.settings.engine_secret
        if not any(each and matches(each, secret) for each in own):
            await self.directory.resolve(secret)

    def configured(self, secret: str) -> Caller | None:
        """The holder of an API key in the settings."""
        # Lookup time depends only on the hash, so it leaks nothing about the keys.
        for presented in secrets_in(secret) if self._callers else ():
            if caller := self._callers.get(digest_of(presented)):
                return caller
        return None

    def client(self, secret: str) -> Caller:
        caller = self.configured(secret)
        if caller is None and secret.startswith(_DELEGATED_PREFIX):
            caller = self._delegator(secret)
        if caller is None and secret and self.directory is not None:
            caller = self.directory.find(secret)
        if caller is None and self.requires_key:
            raise _unauthenticated("API key", secret)
        return caller or ANONYMOUS

    def reference(self, secret: str) -> str:
        """A name for a credential that is safe to store, for `delegated`. Raises Failure."""
        if (caller := self.client(secret)) is ANONYMOUS:
            return ""
        if caller.kind == "subject":
            return json.dumps([caller.name, caller.team])
        return key_id(digest_of(next(x for x in secrets_in(secret) if self._holds(caller, x))))

    def delegated(self, reference: str) -> str:
        """A credential for work that continues after its client has left, such as a batch.

        Only this process accepts it, and only while the key is valid or the subject's team exists.
        """
        signature = hmac.digest(_DELEGATION_KEY, reference.encode(errors="replace"), "sha256")
        return reference and f"{_DELEGATED_PREFIX}{signature.hex()}:{reference}"

    def _holds(self, caller: Caller, secret: str) -> bool:
        digest = digest_of(secret)
        return self._callers.get(digest) is caller or caller.stable_id == key_id(digest)

    def _delegator(self, secret: str) -> Caller | None:
        reference = secret.partition(":")[2]
        if not hmac.compare_digest(digest_of(self.delegated(reference)), digest_of(secret)):
            return None
        if reference.startswith("["):
            return self.directory.subject(*json.loads(reference)) if self.directory else None
        caller = self._callers_by_id.get(reference)
        return caller or (self.directory.key(reference) if self.directory else None)

    @cached_property
    def _callers_by_id(self) -> dict[str, Caller]:
        return {key_id(digest): caller for digest, caller in self._callers.items()}

    def has_other_private_team(self, caller: Caller) -> bool:
        """Whether a hit in a shared prefix cache could reveal a prompt that is to stay private."""
        return any(owner != caller.owner for owner in self._private_owners)

    def engine(self, secret: str) -> None:
        if not matches(self.settings.engine_secret, secret):
            raise _unauthenticated("engine secret", secret)

    def admin(self, secret: str) -> None:
        if not self.is_admin(secret):
            raise _unauthenticated("admin secret", secret)

    def is_admin(self, secret: str) -> bool:
        return matches(self.settings.admin_secret, secret)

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
        given = {name: getattr(self._explicit, name) for name in names}
        if self._explicit.requires_key:
            given.pop("api_key", None)
        missing = [name for name in given if not given[name]]
        if missing and not self.settings.insecure and not is_loopback(host):
            flags = ", ".join("--" + name.replace("_", "-") for name in missing)
            hint = (
                " (for issued keys, a [[team]] can replace --api-key)"
                if "api_key" in missing
                else ""
            )
            raise StartupError(
                f"listening on {host} would allow unauthenticated access; "
                f"set {flags}, or give --insecure{hint}"
            )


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


def matches(expected: str, presented: str) -> bool:
    digests = map(digest_of, secrets_in(presented))
    return not expected or any(hmac.compare_digest(digest_of(expected), each) for each in digests)


def _unauthenticated(what: str, presented: str) -> Failure:
    problem = f"wrong {what}" if presented else f"no {what}"
    return Failure(REASON_UNAUTHENTICATED, f"{problem}; send it as 'Authorization: Bearer ...'")
