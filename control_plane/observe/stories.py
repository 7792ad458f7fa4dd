"""The stories of recent requests. None has anything of a prompt or an answer.

Each kind has its own shelf, so a flood of one kind does not push out the others.
"""

from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from control_plane.jobs.records import JobRecord, PastAttempt
from control_plane.queue.waiter import PastWait
from control_plane.teams.quota import lately
from data_plane.access.callers import Caller
from data_plane.contract.names import LONGEST_NAME
from tokenplane.v1.history_pb2 import RequestStory
from tokenplane.v1.profile_pb2 import Role

_SHELVES = {"usual": 5000, "failed": 2000, "retried": 2000, "slow": 2000, "refused": 1000}
# A request is slow if it took this many times what is usual for its model, and this many seconds.
_SLOW_TIMES, _SLOW_FIRST_TOKEN, _SLOW_DURATION = 3, 1.0, 10.0
_MOST_MODELS = 1000


class Story(NamedTuple):
    """Its times are those of the control plane's clock."""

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


def story_of(job: JobRecord, outcome: str, error: str, now: float) -> Story:
    return Story(
        job.request.request_id[:LONGEST_NAME],
        job.request.session[:LONGEST_NAME],
        job.caller,
        job.asked_model[:LONGEST_NAME],
        job.model,
        outcome,
        error,
        job.arrived_at,
        job.first_token_at,
        now,
        job.charge,
        job.waits.past,
        job.past_attempts,
    )


class Stories:
    def __init__(self) -> None:
        self._shelves = {kind: deque[Story](maxlen=most) for kind, most in _SHELVES.items()}
        #: By model: the usual time to the first token, and to the end.
        self._usual: dict[str, tuple[float, float]] = {}

    def keep(self, story: Story, was_retried: bool) -> None:
        if story.outcome not in ("ok", "cancelled"):
            kind = "failed" if story.attempts or story.waits else "refused"
        else:
            kind = "retried" if was_retried else "slow" if self._is_slow(story) else "usual"
        self._shelves[kind].append(story)

    def find(self, request_id: str) -> Iterator[Story]:
        for shelf in self._shelves.values():
            yield from (story for story in shelf if story.request_id == request_id)

    def _is_slow(self, story: Story) -> bool:
        first = (story.first_token_at or story.ended_at) - story.arrived_at
        whole = story.ended_at - story.arrived_at
        usual_first, usual_whole = self._usual.get(story.model, (0, 0))
        if not usual_whole and len(self._usual) > _MOST_MODELS:
            self._usual.clear()
        self._usual[story.model] = lately(usual_first, first), lately(usual_whole, whole)
        return (first > _SLOW_FIRST_TOKEN and first > _SLOW_TIMES * usual_first) or (
            whole > _SLOW_DURATION and whole > _SLOW_TIMES * usual_whole
        )


def told(story: Story, replica: str, clock_to_wall: float) -> RequestStory:
    def since(start: float, end: float) -> timedelta:
        return timedelta(milliseconds=round((end - start) * 1000))

    arrived_at = story.arrived_at
    message = RequestStory(
        request_id=story.request_id,
        session=story.session,
        replica=replica,
        caller=story.caller.name,
        team=story.caller.team,
        asked_model=story.asked_model,
        model=story.model,
        outcome=story.outcome,
        error=story.error,
    )
    message.time.FromMilliseconds(round((arrived_at + clock_to_wall) * 1000))
    message.duration.FromTimedelta(since(arrived_at, story.ended_at))
    if story.first_token_at is not None:
        message.first_token.FromTimedelta(since(arrived_at, story.first_token_at))
    if story.charge:
        usage = message.usage
        usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens = story.charge
        usage.total_tokens = min(usage.prompt_tokens + usage.completion_tokens, 2**32 - 1)
    for wait in story.waits:
        waited = message.waits.add(reason=wait.reason)
        waited.start.FromTimedelta(since(arrived_at, wait.began_at))
        waited.duration.FromTimedelta(since(wait.began_at, wait.ended_at))
    for attempt in sorted(story.attempts, key=lambda each: each.began_at):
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
    return message
