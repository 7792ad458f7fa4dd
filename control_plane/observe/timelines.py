"""Timelines of recent requests: their waits and attempts, without any prompt or answer text.

Successful, failed, retried, slow and refused requests have separate ring buffers, so a flood of one
kind does not evict the others.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import chain, takewhile
from typing import NamedTuple

from control_plane.jobs.records import JobRecord, PastAttempt
from control_plane.observe.wording import attempt_text, wait_text
from control_plane.queue.waiter import PastWait
from control_plane.teams.quota import moving_average
from data_plane.access.callers import Caller
from data_plane.contract.names import MAX_NAME_CHARACTERS
from tokenplane.v1.history_pb2 import TIMELINE_FILTER_FAILED, ListTimelinesRequest, RequestStory
from tokenplane.v1.profile_pb2 import Role

_BUFFER_SIZES = {"normal": 5000, "failed": 2000, "retried": 2000, "slow": 2000, "refused": 1000}
# A request is slow if its TTFT or duration exceeds both _SLOW_FACTOR times its model's moving
# average, and the corresponding minimum in seconds.
_SLOW_FACTOR, _SLOW_FIRST_TOKEN, _SLOW_DURATION = 3, 1.0, 10.0
_MAX_MODELS = 1000


class Timeline(NamedTuple):
    """One request's timeline. Times are readings of the control plane's monotonic clock."""

    request_id: str
    session: str
    caller: Caller
    asked_model: str
    model: str
    outcome: str
    error: str
    arrived_at: float
    first_token_at: float | None
    ended_at: float
    charge: tuple[int, int, int] | None
    waits: tuple[PastWait, ...]
    attempts: tuple[PastAttempt, ...]
    #: Background work has asked to wait, so it is never slow.
    is_background: bool


def timeline_of(job: JobRecord, outcome: str, error: str, now: float) -> Timeline:
    return Timeline(
        job.request.request_id[:MAX_NAME_CHARACTERS],
        job.request.session[:MAX_NAME_CHARACTERS],
        job.caller,
        job.asked_model[:MAX_NAME_CHARACTERS],
        job.model,
        outcome,
        error,
        job.arrived_at,
        job.first_token_at,
        now,
        job.charge,
        job.waits.past,
        job.past_attempts,
        job.facts.is_background,
    )


class Timelines:
    def __init__(self) -> None:
        self._buffers = {kind: deque[Timeline](maxlen=size) for kind, size in _BUFFER_SIZES.items()}
        #: For each model, the moving averages of TTFT and request duration.
        self._averages: dict[str, tuple[float, float]] = {}

    def keep(self, timeline: Timeline, was_retried: bool) -> None:
        if timeline.outcome not in ("ok", "cancelled"):
            kind = "failed" if timeline.attempts or timeline.waits else "refused"
        else:
            is_slow = not timeline.is_background and self._is_slow(timeline)
            kind = "slow" if is_slow else "retried" if was_retried else "normal"
        self._buffers[kind].append(timeline)

    def find(self, request_id: str) -> Iterator[Timeline]:
        for buffer in self._buffers.values():
            yield from (timeline for timeline in buffer if timeline.request_id == request_id)

    def notable(self, query: ListTimelinesRequest, since: float) -> list[Timeline]:
        """The requests that failed, or were slow, with the latest end first."""
        kinds = ["failed", "refused"] + ["slow"] * (query.filter != TIMELINE_FILTER_FAILED)
        found = _of_model(query.model, self._ended_since(since, kinds))
        return heapq.nlargest(query.limit, found, key=lambda each: each.ended_at)

    def slowest(
        self, query: ListTimelinesRequest, since: float, in_flight: Iterable[Timeline]
    ) -> list[Timeline]:
        """The requests that got their first token after `since`, with the longest TTFT first."""
        found = _of_model(query.model, chain(self._ended_since(since, self._buffers), in_flight))
        timed = (
            (at - each.arrived_at, each)
            for each in found
            if (at := each.first_token_at) is not None and at >= since and not each.is_background
        )
        return [each for _, each in heapq.nlargest(query.limit, timed, key=lambda x: x[0])]

    def _ended_since(self, since: float, kinds: Iterable[str]) -> Iterator[Timeline]:
        for kind in kinds:
            yield from takewhile(lambda x: x.ended_at >= since, reversed(self._buffers[kind]))

    def _is_slow(self, timeline: Timeline) -> bool:
        first = (timeline.first_token_at or timeline.ended_at) - timeline.arrived_at
        whole = timeline.ended_at - timeline.arrived_at
        mean_first, mean_whole = self._averages.get(timeline.model, (0, 0))
        if not mean_whole and len(self._averages) > _MAX_MODELS:
            self._averages.clear()
        self._averages[timeline.model] = (
            moving_average(mean_first, first),
            moving_average(mean_whole, whole),
        )
        return (first > _SLOW_FIRST_TOKEN and first > _SLOW_FACTOR * mean_first) or (
            whole > _SLOW_DURATION and whole > _SLOW_FACTOR * mean_whole
        )


def _of_model(model: str, timelines: Iterable[Timeline]) -> Iterable[Timeline]:
    return (x for x in timelines if (x.model or x.asked_model) == model) if model else timelines


def timeline_proto(timeline: Timeline, replica: str, clock_to_wall: float) -> RequestStory:
    """Convert a timeline to its proto. `clock_to_wall` is wall time minus monotonic time."""

    def since(start: float, end: float) -> timedelta:
        return timedelta(milliseconds=round((end - start) * 1000))

    arrived_at = timeline.arrived_at
    message = RequestStory(
        request_id=timeline.request_id,
        session=timeline.session,
        replica=replica,
        caller=timeline.caller.name,
        team=timeline.caller.team,
        asked_model=timeline.asked_model,
        model=timeline.model,
        outcome=timeline.outcome,
        error=timeline.error,
    )
    message.time.FromMilliseconds(round((arrived_at + clock_to_wall) * 1000))
    message.duration.FromTimedelta(since(arrived_at, timeline.ended_at))
    if timeline.first_token_at is not None:
        message.first_token.FromTimedelta(since(arrived_at, timeline.first_token_at))
    if timeline.charge:
        usage = message.usage
        usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens = timeline.charge
        usage.total_tokens = min(usage.prompt_tokens + usage.completion_tokens, 2**32 - 1)
    for wait in timeline.waits:
        waited = message.waits.add(reason=wait.reason)
        waited.start.FromTimedelta(since(arrived_at, wait.began_at))
        waited.duration.FromTimedelta(since(wait.began_at, wait.ended_at))
        waited.description = wait_text(waited)
    for attempt in sorted(timeline.attempts, key=lambda each: each.began_at):
        tried = message.attempts.add(
            engine=attempt.engine,
            role=Role.Name(attempt.role).removeprefix("ROLE_").lower(),
            deltas=attempt.deltas,
            cached_tokens=attempt.cached_tokens,
            expected_cached_tokens=attempt.expected_cached_tokens,
            outcome=attempt.outcome,
            error=attempt.error,
        )
        tried.start.FromTimedelta(since(arrived_at, attempt.began_at))
        tried.duration.FromTimedelta(since(attempt.began_at, attempt.ended_at))
        tried.description = attempt_text(tried)
    return message
