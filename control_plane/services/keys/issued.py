"""The issued API keys, as one replica knows them.

Replicas agree without consensus. Each change creates a new version of a key's record, and `merge`
keeps the greater of two versions, where a revoked one is greater than any other. Versions may
therefore arrive in any order and any number of times, and a revocation is never undone.

A record holds only the team's name. The team's limits come from the current config file, which also
wins every conflict: a key is suspended while its team is missing or its name is taken there.
"""

import time
from collections.abc import Iterable

from google.protobuf.timestamp_pb2 import Timestamp

from data_plane.access.callers import Caller, key_caller, key_id
from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED
from tokenplane.v1.key_pb2 import KeyRecord


class IssuedKeys:
    def __init__(self, access: Access) -> None:
        self._access = access
        #: Every version that was accepted, in order. Each copy of the keys has a position in it.
        self.log: list[KeyRecord] = []
        # The latest version of each key, including revoked keys, by `key_id`.
        self._records: dict[str, KeyRecord] = {}
        # The ids of the unrevoked keys. Replicas that share no store can issue one name twice.
        self._ids_by_name: dict[str, list[str]] = {}
        self._callers: dict[str, Caller] = {}
        access.on_change.append(self._callers.clear)

    def __len__(self) -> int:
        return len(self._ids_by_name)

    def merge(self, records: Iterable[KeyRecord]) -> None:
        """Apply the versions that are new to this replica. The first one closes an open router."""
        known = len(self.log)
        for record in records:
            old = self._records.get(id := key_id(record.sha256))
            if old is not None and (old.revoked, old.revision) >= (record.revoked, record.revision):
                continue
            self._records[id] = record
            self._callers.pop(id, None)
            self.log.append(record)
            others = [x for x in self._ids_by_name.pop(record.name, ()) if x != id]
            if ids := others if record.revoked else [*others, id]:
                self._ids_by_name[record.name] = ids
            self._access.add_owner(record.team or id)
        if len(self.log) > known:
            self._access.require_keys()
            self._access.version += 1

    def get(self, id: str) -> KeyRecord | None:
        return self._records.get(id)

    def named(self, name: str) -> list[KeyRecord]:
        return [self._records[id] for id in self._ids_by_name.get(name, ())]

    def unrevoked(self) -> list[KeyRecord]:
        return [record for name in sorted(self._ids_by_name) for record in self.named(name)]

    def conflict(self, record: KeyRecord) -> str:
        """How the config file contradicts a key, or "" if it does not."""
        if record.name in self._access.key_names:
            return "the config file has a key of that name"
        if record.team and record.team not in self._access.teams:
            return f"the config file has no team {record.team!r}"
        if not record.team and record.name in self._access.teams:
            return "it is in no team, and the config file has a team of that name"
        return ""

    def caller(self, record: KeyRecord) -> Caller:
        """The holder of a key. Raises Failure if the key is revoked, expired or suspended."""
        if record.revoked:
            raise Failure(REASON_UNAUTHENTICATED, "the API key was revoked")
        if is_expired(record):
            when = record.expire_time.ToJsonString()
            raise Failure(REASON_UNAUTHENTICATED, f"the API key expired at {when}")
        if (caller := self._callers.get(id := key_id(record.sha256))) is None:
            if conflict := self.conflict(record):
                raise Failure(REASON_UNAUTHENTICATED, f"the API key is suspended: {conflict}")
            fields = {field.name: str(value) for field, value in record.limits.ListFields()}
            fields |= {"team": record.team} if record.team else {}
            caller = self._callers[id] = key_caller(record.name, fields, self._access.teams, id)
        return caller


def seconds_of(timestamp: Timestamp) -> float:
    return timestamp.seconds + timestamp.nanos / 1e9


def is_expired(record: KeyRecord) -> bool:
    return record.HasField("expire_time") and seconds_of(record.expire_time) <= time.time()


def next_version(record: KeyRecord) -> KeyRecord:
    """A copy that supersedes `record`, even if this replica's clock is behind its author's."""
    (copy := KeyRecord()).CopyFrom(record)
    copy.revision = max(record.revision + 1, time.time_ns() // 1000)
    return copy
