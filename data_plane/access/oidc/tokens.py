"""Verifies JWTs, and maps each one to a subject in a team."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from typing import Any

import jwt

from data_plane.access.callers import Caller, digest_of, subject_caller
from data_plane.access.keys import Access
from data_plane.access.oidc.provider import ALGORITHMS, Provider
from data_plane.contract.failure import Failure
from data_plane.contract.names import MAX_NAME_CHARACTERS
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED, REASON_UNAVAILABLE

MAX_CACHED_TOKENS = 20_000
_MAX_TOKEN_CHARACTERS = 16 << 10
# Applies to `nbf` and `iat`, for a provider whose clock is ahead. `exp` gets no leeway.
_LEEWAY_SECONDS = 60
_POLL_SECONDS = 1.0


class _UnknownSigner(Exception):
    """No cached key verifies the token."""


class TokenVerifier:
    """Follows the [oidc] settings of `access`. Verified tokens are cached by their hash."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self.is_enabled = False
        self._provider = Provider("")
        self._verified: OrderedDict[bytes, tuple[Caller, float]] = OrderedDict()
        # The signing keys that `_verified` was checked with.
        self._keys = self._provider.keys
        self._configure()
        access.on_change.append(self._configure)

    @property
    def error(self) -> str:
        """Why the provider's signing keys cannot be fetched, or ""."""
        return self._provider.error

    async def run(self) -> None:
        """Keep the signing keys current, until cancelled."""
        while True:
            if self.is_enabled:
                self._provider.refresh_if_due()
                self._drop_if_keys_changed()
            await asyncio.sleep(_POLL_SECONDS)

    def verify(self, token: str) -> tuple[Caller, float]:
        """Return the token's holder and expiry time, without waiting. Raises Failure."""
        try:
            return self._verify(token)
        except _UnknownSigner:
            if not self._provider.is_fresh and self._provider.refresh_early():
                why = "the OIDC provider's signing keys are being fetched; try again"
                raise Failure(REASON_UNAVAILABLE, why) from None
            raise self._unknown_signer() from None

    async def resolve(self, token: str) -> None:
        """Fetch the signing keys if the token needs a new one. Raises Failure if none fits."""
        if not self._has_unknown_signer(token):
            return
        if self._provider.refresh_early():
            await self._provider.wait()
        if self._has_unknown_signer(token):
            raise self._unknown_signer()

    def _has_unknown_signer(self, token: str) -> bool:
        try:
            if self.is_enabled:
                self._verify(token)
        except _UnknownSigner:
            return True
        except Failure:
            pass  # `verify` reports it.
        return False

    def subject(self, name: str, team: str) -> Caller | None:
        if (settings := self._access.teams.get(team)) is None:
            return None
        return subject_caller(name, settings, self._subjects.get(name))

    def _configure(self) -> None:
        settings = self._access.settings
        self.is_enabled = bool(settings.oidc)
        self._subjects = {subject.name: subject for subject in settings.subject}
        self._verified.clear()
        if (issuer := settings.oidc[0].issuer if settings.oidc else "") != self._provider.issuer:
            self._provider = Provider(issuer)

    def _drop_if_keys_changed(self) -> None:
        if self._keys is not self._provider.keys:
            self._keys = self._provider.keys
            self._verified.clear()
            self._access.version += 1

    def _verify(self, token: str) -> tuple[Caller, float]:
        self._drop_if_keys_changed()
        if (verified := self._verified.get(digest := digest_of(token))) is None:
            try:
                claims = self._decode(token)
                expires_at = float(claims["exp"])
            except jwt.ExpiredSignatureError:
                raise _invalid("it has expired") from None
            except jwt.PyJWTError as problem:
                raise _invalid(ascii(str(problem)[:100])[1:-1]) from None
            except (ValueError, TypeError, OverflowError, RecursionError):
                raise _invalid("it is malformed") from None
            verified = self._verified[digest] = self._caller(claims), expires_at
            if len(self._verified) > MAX_CACHED_TOKENS:
                self._verified.popitem(last=False)
        if verified[1] <= time.time():
            raise _invalid("it has expired")
        return verified

    def _decode(self, token: str) -> dict[str, Any]:
        if len(token) > _MAX_TOKEN_CHARACTERS:
            raise _invalid(f"it is longer than {_MAX_TOKEN_CHARACTERS:,} characters")
        (settings,), header = self._access.settings.oidc, jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) not in ALGORITHMS:
            raise _invalid(f"its algorithm must be one of {', '.join(ALGORITHMS)}")
        # Checked first, so that other providers' tokens cause no fetch.
        if jwt.decode(token, options={"verify_signature": False}).get("iss") != settings.issuer:
            raise _invalid("it has another issuer")
        for key in self._keys:
            if key.algorithm_name == algorithm and header.get("kid") in (None, key.key_id):
                with contextlib.suppress(jwt.InvalidSignatureError):
                    claims: dict[str, Any] = jwt.decode(
                        token,
                        key,
                        algorithms=[key.algorithm_name],
                        audience=settings.audience,
                        issuer=settings.issuer,
                        leeway=_LEEWAY_SECONDS,
                        options={"require": ["exp", "iss", "aud", "sub"]},
                    )
                    return claims
        raise _UnknownSigner

    def _caller(self, claims: dict[str, Any]) -> Caller:
        name, claim = claims["sub"], self._access.settings.oidc[0].team_claim
        is_text = isinstance(name, str) and name.isprintable()
        if not (is_text and 0 < len(name) <= MAX_NAME_CHARACTERS):
            raise _invalid(f"its subject must have 1 to {MAX_NAME_CHARACTERS} printable characters")
        value = _claim(claims, claim)
        named = {x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)}
        # The config file's order decides, because a provider lists groups in no fixed order.
        team = next((team for team in self._access.teams if team in named), "")
        if (caller := self.subject(name, team)) is None:
            raise _invalid(f"its claim {claim!r} names none of this router's teams")
        return caller

    def _unknown_signer(self) -> Failure:
        if not self._provider.keys:
            why = "the OIDC provider's signing keys cannot be fetched; `tokenplane status` says why"
            return Failure(REASON_UNAVAILABLE, why)
        return _invalid("none of the provider's keys has signed it")


def _claim(claims: dict[str, Any], name: str) -> object:
    """The claim of that name, or else a nested one, such as Keycloak's `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: object = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _invalid(why: str) -> Failure:
    return Failure(REASON_UNAUTHENTICATED, f"the JWT is not accepted: {why}")
