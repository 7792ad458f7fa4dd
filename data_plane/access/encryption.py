"""Authenticated encryption of text that clients keep and send back, such as hidden reasoning.

A token is `tokenplane:v1:` and the base64 of a key id, a nonce and the AES-SIV ciphertext, whose
associated data names the team. The key comes from the first --encryption-secret, else from the
admin secret, else from a secret generated in the state folder. So processes that share their
secrets can read each other's tokens, also after a restart.

Each key that has been used is also saved in the state folder, so that changing a secret does not
strand conversations. An old key only decrypts. Forging a token with it gains nothing, since a
client may put any text into its own conversation.
"""

import base64
import contextlib
import functools
import hashlib
import logging
import secrets
from collections.abc import Hashable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from data_plane.access.callers import ANONYMOUS, Caller
from data_plane.access.generated import read_or_create
from data_plane.access.settings import AccessSettings
from data_plane.runtime.state_folder import state_folder

log = logging.getLogger("tokenplane.access")

PREFIX = "tokenplane:v1:"
# Release 0.2.0 wrote this and plain base64.
_UNENCRYPTED_PREFIX = "tokenplane:"
_ID_BYTES, _NONCE_BYTES, _KEY_BYTES = 8, 16, 64


class Keyring:
    """A process's encryption keys, which are derived on first use."""

    def __init__(self, settings: AccessSettings) -> None:
        self._secrets = list(filter(None, (*settings.encryption_secret, settings.admin_secret)))
        self._folder = state_folder(settings.state_dir) / "encryption-keys"

    @functools.cached_property
    def current(self) -> bytes:
        """The key for new tokens."""
        key = _derive(self._secrets[0]) if self._secrets else self._generated()
        with contextlib.suppress(OSError):  # A read-only container rotates by --encryption-secret.
            read_or_create(self._folder / _id_of(key).hex(), key.hex())
        return key

    def find(self, key_id: bytes) -> bytes | None:
        for key in (self.current, *map(_derive, self._secrets)):
            if _id_of(key) == key_id:
                return key
        try:
            return bytes.fromhex((self._folder / key_id.hex()).read_text("ascii"))
        except (OSError, ValueError):
            return None

    def _generated(self) -> bytes:
        try:
            return _derive(read_or_create(self._folder / "generated", secrets.token_urlsafe(32)))
        except OSError as problem:
            log.warning(
                "only this process can read the reasoning and summaries that it encrypts (%s); "
                "set --encryption-secret or --state-dir",
                problem,
            )
            return _process_key()


class Cipher:
    """Encrypts and decrypts for one request of one team."""

    def __init__(self, keyring: Keyring, caller: Caller) -> None:
        self._keyring = keyring
        self._team = b"anonymous" if caller is ANONYMOUS else f"team:{caller.owner}".encode()

    @functools.cached_property
    def _nonce(self) -> bytes:
        # AES-SIV is safe with a repeated nonce. Sharing one makes an item's token the same in
        # every event of a stream.
        return secrets.token_bytes(_NONCE_BYTES)

    @property
    def scope(self) -> Hashable:
        """A value that is equal for ciphers that can decrypt the same tokens."""
        return self._keyring, self._team

    def encrypt(self, text: str) -> str:
        key = self._keyring.current
        # OpenSSL's AES-SIV rejects empty input, hence the extra byte.
        encrypted = AESSIV(key).encrypt(b"\0" + text.encode(), [self._team, self._nonce])
        return PREFIX + base64.b64encode(_id_of(key) + self._nonce + encrypted).decode()

    def decrypt(self, token: str) -> str | None:
        """Return None for a token of another server or team, or one that was altered."""
        with contextlib.suppress(ValueError):
            if token.startswith(PREFIX):
                return self._decrypt(base64.b64decode(token.removeprefix(PREFIX), validate=True))
            if token.startswith(_UNENCRYPTED_PREFIX):
                encoded = token.removeprefix(_UNENCRYPTED_PREFIX)
                return base64.b64decode(encoded, validate=True).decode()
        return None

    def _decrypt(self, data: bytes) -> str | None:
        end = _ID_BYTES + _NONCE_BYTES
        key_id, nonce, encrypted = data[:_ID_BYTES], data[_ID_BYTES:end], data[end:]
        if not encrypted or (key := self._keyring.find(key_id)) is None:
            return None
        # A conversation that began before the router had API keys belongs to no team.
        for team in self._team, b"anonymous":
            with contextlib.suppress(InvalidTag):
                return AESSIV(key).decrypt(encrypted, [team, nonce])[1:].decode()
        return None


@functools.cache
def _derive(secret: str) -> bytes:
    """Stretch the secret, because a client can test guesses against its tokens offline."""
    salt = b"tokenplane encryption"
    return hashlib.scrypt(secret.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=_KEY_BYTES)


@functools.cache
def _process_key() -> bytes:
    return secrets.token_bytes(_KEY_BYTES)


def _id_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:_ID_BYTES]
