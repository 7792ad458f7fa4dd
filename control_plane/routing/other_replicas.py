"""The attempts of other replicas, as an engine reports them in its heartbeats.

They enter the same prefill backlog and KV memory model as this replica's own attempts. Without
them, a replica would send prompts to a backlogged engine, and would measure it as slow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random

from control_plane.routing.kv.memory import KvMemory, Turn
from control_plane.routing.target import Target
from tokenplane.v1.engine_pb2 import OtherAttempt

# Bounds this replica's memory if an engine never reports that attempts have ended.
_MAX_ATTEMPTS = 100_000
_MAX_JITTER = 0.7


@dataclass(slots=True, eq=False)
class _Attempt:
    target: Target
    turn: tuple[KvMemory, Turn] | None = None


class OtherAttempts:
    """Tracks the other replicas' attempts on one engine."""

    def __init__(self, targets: Sequence[Target], rng: Random) -> None:
        self._rng = rng
        self._targets = targets
        self._open: dict[int, _Attempt] = {}

    def apply(self, events: Iterable[OtherAttempt], now: float) -> None:
        for event in events:
            then = now - event.seconds_ago if 0 < event.seconds_ago < 1e9 else now
            match event.WhichOneof("kind"):
                case "began":
                    self._begin(event.id, event.began, then)
                case "first_token" if attempt := self._open.get(event.id):
                    attempt.target.backlog.finish(attempt, then)
                case "ended":
                    self._end(event.id, event.ended, then)

    def _begin(self, id: int, began: OtherAttempt.Began, then: float) -> None:
        if began.rank >= len(self._targets) or id in self._open:
            return
        if len(self._open) >= _MAX_ATTEMPTS:
            self._end(next(iter(self._open)), OtherAttempt.Ended(), then)
        attempt = self._open[id] = _Attempt(target := self._targets[began.rank])
        target.backlog.add(attempt, began.prefill_tokens, then)
        target.backlog.jitter = self._rng.uniform(0, _MAX_JITTER)
        if (memory := target.memory) is not None:
            waited = began.waited_seconds if 0 < began.waited_seconds < 1e9 else 0
            attempt.turn = memory, memory.begin(began.marks[:], began.prompt_tokens, then - waited)

    def _end(self, id: int, ended: OtherAttempt.Ended, then: float) -> None:
        if (attempt := self._open.pop(id, None)) is not None:
            attempt.target.backlog.drop(attempt, then)
            if attempt.turn is not None:
                memory, turn = attempt.turn
                memory.end(turn, ended.computed, ended.completion_tokens, then)
