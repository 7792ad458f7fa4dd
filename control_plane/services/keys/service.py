"""The AdminService RPCs that create, list, expire and revoke API keys."""

import asyncio
import time
from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from control_plane.observe.events import EventLog
from control_plane.services.handlers import Context
from control_plane.services.keys.directory import LocalDirectory
from control_plane.services.keys.issued import IssuedKeys, is_expired, next_version
from control_plane.services.keys.storage import KeyStorage
from control_plane.services.keys.sync import KeySync
from control_plane.services.replicas.peers import Peers
from control_plane.store.store import PAGE, Store
from data_plane.access.callers import ANONYMOUS, LIMITS, digest_of
from data_plane.access.credentials import new_issued_key
from data_plane.access.keys import Access
from data_plane.access.settings import MAX_LIMIT
from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.wording import counted
from data_plane.runtime.background import keep_running
from data_plane.runtime.options import suggestion
from tokenplane.v1 import key_pb2 as pb
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_UNAVAILABLE
from tokenplane.v1.history_pb2 import EVENT_KIND_KEY_CHANGED
from tokenplane.v1.overview_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Problem
from tokenplane.v1.process_pb2 import MissedReplica

MAX_KEYS = 100_000
_MAX_NAME_CHARACTERS = 128
_LAST_SECOND = 253_402_300_799  # The end of the year 9999, where Timestamp's range ends.


class KeyService:
    def __init__(self, access: Access, store: Store, peers: Peers, events: EventLog) -> None:
        self._access, self._events = access, events
        self._issued = IssuedKeys(access)
        self._storage = KeyStorage(self._issued, store, access)
        self.sync = KeySync(self._issued, peers)
        self.directory = access.directory = LocalDirectory(self._issued, access)
        self._suspended: list[pb.KeyRecord] = []
        self._suspended_at = -1

    async def load(self) -> None:
        await self._storage.load()

    async def run(self) -> None:
        await keep_running(self._storage.run, self.sync.run, self.directory.tokens.run)

    def problems(self) -> list[Problem]:
        """What `status` should report about this replica's keys and its OIDC provider."""
        if self._suspended_at != self._access.version:
            self._suspended_at = self._access.version
            self._suspended = list(filter(self._issued.conflict, self._issued.unrevoked()))
        problems = []
        if error := self.directory.tokens.error:
            summary = "The OIDC provider's signing keys cannot be fetched"
            problems.append(Problem(severity=SEVERITY_ERROR, summary=summary, detail=error))
        if keys := self._suspended:
            summary = (
                f"{counted(len(keys), 'API key')} {'is' if len(keys) == 1 else 'are'} suspended"
            )
            detail = f"{keys[0].name}: {self._issued.conflict(keys[0])}; see `tokenplane keys list`"
            problems.append(Problem(severity=SEVERITY_WARNING, summary=summary, detail=detail))
        return problems

    async def create_key(self, request: pb.CreateKeyRequest, _: Context) -> pb.CreateKeyResponse:
        secret = new_issued_key()
        record = next_version(
            pb.KeyRecord(
                sha256=digest_of(secret),
                name=request.name,
                team=request.team,
                limits=request.limits,
            )
        )
        record.limits.DiscardUnknownFields()
        record.create_time.FromSeconds(int(time.time()))
        reply = pb.CreateKeyResponse(key=secret, name=request.name, team=request.team)
        if request.HasField("expire_time"):
            _set_expiry(record, request.expire_time)
            reply.expire_time.CopyFrom(record.expire_time)
        self._check(record)
        try:
            self._access.prepare_secrets()
        except StartupError as problem:
            raise Failure(REASON_UNAVAILABLE, str(problem)) from None
        if self._issued.named(record.name) or not await self._storage.create(record):
            why = f"there is already a key named {record.name!r}; revoke it, or choose another name"
            raise Failure.invalid(why, "name")
        team = f" in the team {record.team!r}" if record.team else ""
        self._log(record.name, f"was created{team}")
        reply.missed.extend(await self.sync.publish())
        return reply

    async def list_keys(self, _: pb.ListKeysRequest, context: Context) -> pb.ListKeysResponse:
        reply = pb.ListKeysResponse(teams=sorted(self._access.teams))
        for count, record in enumerate(self._issued.unrevoked(), 1):
            problem = self._issued.conflict(record)
            reply.keys.add(
                name=record.name,
                team=record.team,
                create_time=record.create_time,
                expire_time=record.expire_time if record.HasField("expire_time") else None,
                limits=record.limits,
                state="expired" if is_expired(record) else "suspended" if problem else "active",
                problem=problem,
            )
            if count % PAGE == 0:
                await asyncio.sleep(0)
        return reply

    async def expire_key(self, request: pb.ExpireKeyRequest, _: Context) -> pb.ExpireKeyResponse:
        versions = self._next_versions(request.name)
        # Whole seconds, so that the key has also expired on a replica whose clock is a little slow.
        now = Timestamp(seconds=int(time.time()))
        for record in versions:
            _set_expiry(record, request.expire_time if request.HasField("expire_time") else now)
        what = f"was set to expire at {versions[0].expire_time.ToJsonString()}"
        return pb.ExpireKeyResponse(missed=await self._change(versions, what))

    async def revoke_key(self, request: pb.RevokeKeyRequest, _: Context) -> pb.RevokeKeyResponse:
        if not self._issued.named(request.name) and self._storage.has_unsaved(request.name):
            # This repeats a call that revoked the key but could not store that.
            return pb.RevokeKeyResponse(missed=await self._save())
        versions = self._next_versions(request.name)
        for record in versions:
            record.revoked = True
        return pb.RevokeKeyResponse(missed=await self._change(versions, "was revoked"))

    def _check(self, record: pb.KeyRecord) -> None:
        name, teams = record.name, self._access.teams
        # The name is a segment of a URL's path, in which ":" starts a custom method.
        is_segment = name not in ("", ".", "..") and "/" not in name and ":" not in name
        is_plain = name.isprintable() and name == name.strip()
        if not (is_segment and is_plain and len(name) <= _MAX_NAME_CHARACTERS):
            raise Failure.invalid(
                f"a key needs a name of 1 to {_MAX_NAME_CHARACTERS} printable characters, "
                'with no "/" or ":", and no space at either end',
                "name",
            )
        if name == ANONYMOUS.name:
            raise Failure.invalid(
                f"the name {name!r} is reserved for clients without a key", "name"
            )
        if record.team and record.team not in teams:
            team = record.team[:200]
            hint = suggestion(team, teams) or "; add a [[team]] of that name to the config file"
            raise Failure.invalid(f"there is no team {team!r}{hint}", "team")
        if conflict := self._issued.conflict(record):
            raise Failure.invalid(f"the key cannot be named {name!r}: {conflict}", "name")
        if is_expired(record):
            raise Failure.invalid("expireTime is in the past", "expireTime")
        for limit in LIMITS:
            if getattr(record.limits, limit) > MAX_LIMIT:
                raise Failure.invalid(f"{limit} must be at most {MAX_LIMIT:,}", "limits")
        if len(self._issued) >= MAX_KEYS:
            raise Failure.invalid(f"there are already {MAX_KEYS:,} keys; revoke some")

    def _next_versions(self, name: str) -> list[pb.KeyRecord]:
        if records := self._issued.named(name):
            return list(map(next_version, records))
        if name in self._access.key_names:
            raise Failure.invalid(
                f"the key {name!r} is in the config file; remove it there", "name"
            )
        raise Failure(REASON_NOT_FOUND, f"there is no key named {name[:200]!r}", "name")

    async def _change(self, versions: Sequence[pb.KeyRecord], what: str) -> list[MissedReplica]:
        """Apply the change before storing it, so that a failing store cannot keep a key valid."""
        self._issued.merge(versions)
        self._log(versions[0].name, what)
        return await self._save()

    async def _save(self) -> list[MissedReplica]:
        missed, _ = await asyncio.gather(self.sync.publish(), self._store())
        return missed

    async def _store(self) -> None:
        try:
            await self._storage.save()
        except Failure as failure:
            why = f"the change is in effect but not yet stored, so try again: {failure.message}"
            raise Failure(REASON_UNAVAILABLE, why) from None

    def _log(self, name: str, what: str) -> None:
        self._events.add(EVENT_KIND_KEY_CHANGED, f"the key {name!r} {what}")


def _set_expiry(record: pb.KeyRecord, at: Timestamp) -> None:
    if not (0 < at.seconds <= _LAST_SECOND and 0 <= at.nanos < 10**9):
        raise Failure.invalid("expireTime must be between the years 1970 and 9999", "expireTime")
    record.expire_time.CopyFrom(Timestamp(seconds=at.seconds, nanos=at.nanos))
