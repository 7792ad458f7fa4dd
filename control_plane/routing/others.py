"""The attempts of other replicas, as an engine tells of them.

They enter the same backlog and the same KV memory as this replica's own. Without them a replica
would send prompts to an engine that is behind, and take the others' work for a slow engine.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random

from control_plane.routing.kv.memory import Memory, Turn
from control_plane.routing.ledger import Account
from tokenplane.v1.engine_pb2 import OtherAttempt

# An engine that never tells of an end must not fill the replica's memory.
_MOST_ATTEMPTS = 100_000
_MOST_LATENESS = 0.7


@dataclass(slots=True, eq=False)
class _Attempt:
    account: Account
    turn: tuple[Memory, Turn] | None = None


class OtherAttempts:
    """Those on one engine."""

    def __init__(self, accounts: Sequence[Account], rng: Random) -> None:
        self._rng = rng
        self._accounts = accounts
        self._open: dict[int, _Attempt] = {}

    def take(self, moments: Iterable[OtherAttempt], now: float) -> None:
        for moment in moments:
            then = now - moment.seconds_ago if 0 < moment.seconds_ago < 1e9 else now
            match moment.WhichOneof("kind"):
                case "began":
                    self._begin(moment.id, moment.began, then)
                case "first_token" if attempt := self._open.get(moment.id):
                    attempt.account.backlog.finish(attempt, then)
                case "ended":
                    self._end(moment.id, moment.ended, then)

    def _begin(self, id: int, began: OtherAttempt.Began, then: float) -> None:
        if began.rank >= len(self._accounts) or id in self._open:
            return
        if len(self._open) >= _MOST_ATTEMPTS:
            self._end(next(iter(self._open)), OtherAttempt.Ended(), then)
        attempt = self._open[id] = _Attempt(account := self._accounts[began.rank])
        account.backlog.add(attempt, began.prefill_tokens, then)
        account.backlog.lateness = self._rng.uniform(0, _MOST_LATENESS)
        if (memory := account.memory) is not None:
            waited = began.waited_seconds if 0 < began.waited_seconds < 1e9 else 0
            attempt.turn = memory, memory.begin(began.marks[:], began.prompt_tokens, then - waited)

    def _end(self, id: int, ended: OtherAttempt.Ended, then: float) -> None:
        if (attempt := self._open.pop(id, None)) is not None:
            attempt.account.backlog.drop(attempt, then)
            if attempt.turn is not None:
                memory, turn = attempt.turn
                memory.end(turn, ended.computed, ended.completion_tokens, then)
