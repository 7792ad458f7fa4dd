"""Fetches and caches the signing keys of an OpenID Connect provider.

The keys are fetched at the start and every five minutes, so a withdrawn key stops working. A token
that no cached key verifies causes an early fetch, so a new key works at once. Anyone can send such
a token, so early fetches are rate-limited. If a fetch fails, the cached keys stay in use.
"""

import asyncio
import contextlib
import http.client
import json
import logging
import math
import time
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import jwt

from data_plane.access.addresses import is_secure_url

log = logging.getLogger("tokenplane.access")

#: The accepted signature algorithms. None is symmetric: a public key must not serve as a secret.
ALGORITHMS = (
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
)
REFRESH_SECONDS = 300.0
# The interval after a failed fetch, and the average interval between early fetches.
RETRY_SECONDS = 5.0
_EARLY_FETCH_BURST = 3
_TIMEOUT_SECONDS = 5.0
_MAX_BYTES = 1 << 20
_MAX_KEYS = 100
_MIN_RSA_BITS = 2048


class Provider:
    def __init__(self, issuer: str) -> None:
        self.issuer = issuer
        #: The signing keys. The list is replaced only when they change.
        self.keys: list[jwt.PyJWK] = []
        #: Why the last fetch failed, or "".
        self.error = ""
        self._published: object = None
        self._fetch: asyncio.Task[None] | None = None
        self._due_at = self._bucket_full_at = 0.0
        self._fetched_at = -math.inf

    @property
    def is_fresh(self) -> bool:
        """Whether the keys were fetched just now."""
        return time.monotonic() - self._fetched_at < RETRY_SECONDS

    def refresh_if_due(self) -> None:
        if self._fetch is None and time.monotonic() >= self._due_at:
            self._fetch = asyncio.create_task(self._refresh())

    def refresh_early(self) -> bool:
        """Start a fetch if the rate limit allows it. Returns whether one is now running."""
        now = time.monotonic()
        full_at = max(now, self._bucket_full_at) + RETRY_SECONDS
        if self._fetch is None and full_at - now <= _EARLY_FETCH_BURST * RETRY_SECONDS:
            self._bucket_full_at = full_at
            self._fetch = asyncio.create_task(self._refresh())
        return self._fetch is not None

    async def wait(self) -> None:
        """Wait a limited time for the running fetch."""
        if self._fetch is not None:
            await asyncio.wait([self._fetch], timeout=_TIMEOUT_SECONDS)

    async def _refresh(self) -> None:
        try:
            published, keys = await asyncio.to_thread(_fetch_keys, self.issuer)
        except (OSError, ValueError, RecursionError, http.client.HTTPException) as problem:
            if self.error != (error := str(problem)[:300] or type(problem).__name__):
                log.warning("cannot fetch the signing keys of %s: %r", self.issuer, error)
            self.error = error
        else:
            self.error, self._fetched_at = "", time.monotonic()
            if published != self._published:
                self._published, self.keys = published, keys
        finally:
            self._fetch = None
            self._due_at = time.monotonic() + (RETRY_SECONDS if self.error else REFRESH_SECONDS)


def _fetch_keys(issuer: str) -> tuple[object, list[jwt.PyJWK]]:
    """Return the provider's key set, as published and as usable keys. This blocks."""
    discovery = _get(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if (named := discovery.get("issuer")) != issuer:
        raise ValueError(f"its discovery document names the issuer {str(named)[:200]!r}")
    url = str(discovery.get("jwks_uri"))
    if not (url.startswith("https://") or (issuer.startswith("http://") and is_secure_url(url))):
        raise ValueError("its jwks_uri is not an HTTPS URL")
    published = _get(url).get("keys")
    if not isinstance(published, list):
        raise ValueError("its jwks_uri has no list of keys")
    return published, [key for each in published[:_MAX_KEYS] for key in _signing_keys(each)]


def _signing_keys(jwk: object) -> list[jwt.PyJWK]:
    """A published key, once for each accepted algorithm that it may be used with."""
    if not isinstance(jwk, dict) or jwk.get("use", "sig") != "sig" or "d" in jwk:
        return []
    # Other types of key imply their algorithm.
    algorithms = ALGORITHMS[:6] if jwk.get("kty") == "RSA" and "alg" not in jwk else (None,)
    with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError, KeyError, NotImplementedError):
        keys = [jwt.PyJWK(jwk, algorithm) for algorithm in algorithms]
        is_weak = jwk["kty"] == "RSA" and keys[0].key.key_size < _MIN_RSA_BITS
        return [key for key in keys if key.algorithm_name in ALGORITHMS and not is_weak]
    return []


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could lead from HTTPS to plain HTTP."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _get(url: str) -> dict[str, Any]:
    # Plain HTTP is allowed only on loopback, so it must not go through a proxy.
    proxies = urllib.request.ProxyHandler({} if urlsplit(url).scheme == "http" else None)
    headers = {"Accept": "application/json", "User-Agent": "tokenplane"}
    opener, body = urllib.request.build_opener(_NoRedirects, proxies), b""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with opener.open(urllib.request.Request(url, headers=headers), None, _TIMEOUT_SECONDS) as reply:
        while chunk := reply.read1(1 << 16):
            if len(body := body + chunk) > _MAX_BYTES or time.monotonic() > deadline:
                raise ValueError(f"{url[:200]} sends too much, or too slowly")
    if not isinstance(document := json.loads(body), dict):
        raise ValueError(f"{url[:200]} is not a JSON object")
    return document
