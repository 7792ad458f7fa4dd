"""A control plane's `Directory` of issued keys and JWTs, and the servicer of IdentityService."""

from control_plane.services.handlers import Context
from control_plane.services.keys.issued import IssuedKeys, seconds_of
from data_plane.access.callers import ANONYMOUS, Caller, digest_of, key_id
from data_plane.access.credentials import is_issued_key, is_jwt
from data_plane.access.keys import Access, secret_in, secrets_in
from data_plane.access.oidc.tokens import TokenVerifier
from data_plane.contract.failure import Failure
from tokenplane.v1.identity_pb2 import IdentifyRequest, IdentifyResponse


class LocalDirectory:
    # Only a facade learns this from its directory.
    requires_key = False

    def __init__(self, issued: IssuedKeys, access: Access) -> None:
        self._issued, self._access = issued, access
        self.tokens = TokenVerifier(access)

    @property
    def may_wait(self) -> bool:
        return self.tokens.is_enabled

    def find(self, credential: str) -> Caller | None:
        return self._find(credential)[0]

    async def resolve(self, credential: str) -> None:
        secrets = secrets_in(credential)
        for token in filter(is_jwt, secrets):
            try:
                await self.tokens.resolve(token)
            except Failure:
                if len(secrets) == 1:  # Otherwise the other one may be valid.
                    raise

    def key(self, id: str) -> Caller | None:
        record = self._issued.get(id)
        return None if record is None else self._issued.caller(record)

    def subject(self, name: str, team: str) -> Caller | None:
        return self.tokens.subject(name, team) if self.tokens.is_enabled else None

    async def identify(self, _: IdentifyRequest, context: Context) -> IdentifyResponse:
        credential = secret_in(context.invocation_metadata())
        if (caller := self._access.client(credential)) is ANONYMOUS:
            return IdentifyResponse()
        expires_at = 0 if self._access.configured(credential) else self._find(credential)[1]
        return IdentifyResponse(
            name=caller.name, team=caller.team, owner=caller.owner, expires_at=expires_at
        )

    def _find(self, credential: str) -> tuple[Caller | None, float]:
        """Return the holder, and when the credential expires or else 0. Raises Failure."""
        refusal = None
        for secret in secrets_in(credential):
            try:
                if is_issued_key(secret):
                    record = self._issued.get(key_id(digest := digest_of(secret)))
                    if record is not None and record.sha256 == digest:
                        return self._issued.caller(record), seconds_of(record.expire_time)
                elif self.tokens.is_enabled and is_jwt(secret):
                    return self.tokens.verify(secret)
            except Failure as failure:
                refusal = failure.reason, failure.message
        if refusal:
            raise Failure(*refusal)
        return None, 0
