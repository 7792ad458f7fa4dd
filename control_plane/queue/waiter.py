"""A request as the queue sees it, and the state that the queue keeps for it."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

from control_plane.health.events import RequestHealth
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Leases
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Timer
from tokenplane.v1 import history_pb2 as history
from tokenplane.v1.history_pb2 import WaitReason

_MAX_PAST_WAITS = 16
_REFUSABLE = (
    history.WAIT_REASON_NO_ENGINE,
    history.WAIT_REASON_BUSY,
    history.WAIT_REASON_PAUSED,
    history.WAIT_REASON_RATE_LIMIT,
)


class PastWait(NamedTuple):
    reason: WaitReason.ValueType
    began_at: float
    ended_at: float


class WaitState(Struct, eq=False):
    """One request's waits. Its job holds this, and only the queue package writes it."""

    #: --max-waiting-time counts from here.
    since: float
    #: The name of the wait list that the request is in, or "", and when it entered that.
    current: str = ""
    entered_at: float = 0.0
    #: The time spent in each wait list that it has entered, by name. The metrics export this.
    seconds: dict[str, float] = {}

    #: When it was last seen to wait for an engine that was only busy or paused.
    servable_at: float = -math.inf
    #: How long it waited for an engine, the last time that it had to.
    last_engine_wait: float = 0.0
    #: Set once it has run or has waited for KV memory. Load shedding then leaves it alone.
    is_protected: bool = False
    #: Cleared when its wait for KV memory times out.
    may_wait_for_kv: bool = True
    #: The targets that lacked KV capacity for it when it began to wait.
    crowded: TargetSet = 0
    #: Ends its wait for a poison trial, whichever list it is in by then.
    trial_timer: Timer | None = None

    #: The reason shown to operators, since when, and the latest earlier ones. Waits that last only
    #: a moment, such as the stagger, leave the reason as it is.
    reason: WaitReason.ValueType = history.WAIT_REASON_UNSPECIFIED
    reason_since: float = 0.0
    past: tuple[PastWait, ...] = ()

    @property
    def may_be_refused(self) -> bool:
        """Whether the reported wait can end in an error. One for KV memory or a retry cannot."""
        return self.reason in _REFUSABLE

    @property
    def has_lacked_engines(self) -> bool:
        """Whether it has had a wait that more engines could have shortened."""
        return any(each.reason != history.WAIT_REASON_RATE_LIMIT for each in self.past)

    def report(self, reason: WaitReason.ValueType, now: float) -> None:
        if reason != self.reason:
            if self.reason:
                ended = PastWait(self.reason, self.reason_since, now)
                self.past = (*self.past[1 - _MAX_PAST_WAITS :], ended)
            self.reason, self.reason_since = reason, now


class Waiter(Protocol):
    """A request. Once submitted, it is launched or refused, unless it is withdrawn first."""

    #: Not set while the request waits for its model.
    demand: Demand
    health: RequestHealth
    waits: WaitState

    def launch(self, leases: Leases) -> None: ...

    def refuse(self, failure: Failure) -> None: ...

    def wait_began(self) -> None:
        """Called when it begins to wait for a rate limit, a model, an engine or KV memory."""

    def guard(self, step: Callable[[], None]) -> None:
        """Run `step`, and fail only this request if that raises."""
