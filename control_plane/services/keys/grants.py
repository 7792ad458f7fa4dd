"""Lets a response be stored although its credential stopped being valid during the answer.

A facade stores a response with its client's credential, when the answer ends. JWTs often last only
minutes, so without this a long answer could be lost to its conversation.
"""

from collections import Counter

from control_plane.jobs.observer import Observer
from control_plane.jobs.records import JobRecord
from data_plane.access.callers import digest_of
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Clock

_GRANT_SECONDS = 15.0


class Grants(Observer):
    """A grant lets one credential write one response, for a moment after its answer has ended."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # The hash of each running answer's credential, by the response's owner and id.
        self._running: dict[tuple[str, str], bytes] = {}
        # The response's owner, by the hash of the credential and the response's id.
        self._owners: dict[tuple[bytes, str], str] = {}
        self._counts = Counter[bytes]()

    def expect(self, credential: str, owner: str, response_id: str) -> None:
        """Call this just before the job starts."""
        self._running[owner, response_id] = digest_of(credential)

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        if not (id := job.request.response_id):
            return
        holder = self._running.pop((job.caller.owner, id), None)
        if holder is not None and (holder, id) not in self._owners:
            self._owners[holder, id] = job.caller.owner
            self._counts[holder] += 1
            self._clock.call_later(_GRANT_SECONDS, lambda: self._remove(holder, id))

    def has_any(self, credential: str) -> bool:
        return digest_of(credential) in self._counts

    def take(self, credential: str, response_id: str) -> str | None:
        """Use up a grant, and return the response's owner. None if there is no such grant."""
        return self._remove(digest_of(credential), response_id)

    def _remove(self, holder: bytes, response_id: str) -> str | None:
        if (owner := self._owners.pop((holder, response_id), None)) is not None:
            self._counts[holder] -= 1
            if not self._counts[holder]:
                del self._counts[holder]
        return owner
