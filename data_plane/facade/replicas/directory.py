"""A standalone facade's `Directory`, which asks the control plane whom a credential belongs to.

The answers are cached until the credential expires or a replica reports a change. They let the
facade refuse a request before it reads the body, and encrypt for the right team. The control plane
still checks every call itself.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from data_plane.access.callers import Caller, digest_of
from data_plane.access.credentials import is_issued_key, is_jwt
from data_plane.access.keys import Access, secrets_in
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED
from tokenplane.v1.identity_pb2 import IdentifyResponse

_MAX_CACHED = 20_000


class _Identity(NamedTuple):
    # None if the control plane requires no key.
    caller: Caller | None
    expires_at: float
    version: int


class RemoteDirectory:
    may_wait = True

    def __init__(
        self, access: Access, identify: Callable[[str], Awaitable[IdentifyResponse]]
    ) -> None:
        self._access, self._identify = access, identify
        self.requires_key = False
        self._identities: OrderedDict[bytes, _Identity] = OrderedDict()
        self._version = 0

    def changed(self, requires_key: bool) -> None:
        """Mark the cache as stale. It is not emptied, since running requests still use it."""
        self.requires_key = requires_key
        self._version += 1

    def find(self, credential: str) -> Caller | None:
        identity = self._identities.get(digest_of(credential))
        return identity.caller if identity else None

    async def resolve(self, credential: str) -> None:
        if not self._should_ask(credential):
            self._identities.pop(digest_of(credential), None)
            return
        known, version = self._identities.get(digest := digest_of(credential)), self._version
        if known and known.version == version and time.time() < known.expires_at:
            return
        try:
            reply = await self._identify(credential)
        except Failure as failure:
            if failure.reason == REASON_UNAUTHENTICATED:
                self._identities.pop(digest, None)
            raise
        caller = Caller(reply.name, reply.team, stable_owner=reply.owner) if reply.name else None
        self._identities[digest] = _Identity(caller, reply.expires_at or math.inf, version)
        self._identities.move_to_end(digest)
        if len(self._identities) > _MAX_CACHED:
            self._identities.popitem(last=False)

    def key(self, id: str) -> None:
        """Delegated work runs only in a control plane's process."""

    def subject(self, name: str, team: str) -> None:
        """Delegated work runs only in a control plane's process."""

    def _should_ask(self, credential: str) -> bool:
        """A facade with keys of its own does not accept the other keys of a replica's config."""
        if credential and not self._access.key_names and self._access.requires_key:
            return True
        return any(is_issued_key(x) or is_jwt(x) for x in secrets_in(credential))
