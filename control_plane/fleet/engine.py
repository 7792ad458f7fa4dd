"""An attached engine, as one replica sees it."""

from control_plane.fleet.breaker import Breaker
from control_plane.fleet.link import Link
from data_plane.contract.reach import reach_of
from data_plane.contract.weights import weights_versions
from tokenplane.v1.engine_pb2 import Elsewhere
from tokenplane.v1.profile_pb2 import ROLE_MIXED, Condition, Load, Profile

#: An engine's Retry-After of up to so many seconds is waited out. Of a longer one clients are told.
SHORT_REST = 2.0


class Engine:
    """Lives as long as its link. An engine that attaches again is a new Engine."""

    def __init__(self, profile: Profile, link: Link, now: float) -> None:
        self.link = link
        self.name = profile.name
        self.attached_at = now
        self.breaker = Breaker()
        #: Set when it has answered "busy": it gets nothing new before then.
        self.busy_until = 0.0
        #: Whether it has given a token or an answer since the last sweep.
        self.made_progress = False
        #: Doubted, it gets work only if no other engine can take it. Stalled, it is known to hang.
        self.is_doubted = self.is_stalled = False
        #: How many of its attempts are suspected of crashing engines.
        self.suspects = 0
        self.confirms_trials = False

        # The ledger. Only leases change it.
        self.leases = 0
        self.active_tokens = 0

        # What the engine reports.
        self.set_load(Load())
        self.set_profile(profile)
        self.set_condition(Condition())
        self.set_elsewhere(Elsewhere())

    # The setters copy what routing reads into plain attributes, which are faster than protobuf's.

    def set_profile(self, profile: Profile) -> None:
        self.profile = profile
        self.role = profile.role or ROLE_MIXED
        self.capacity = profile.capacity
        self.ranks = profile.ranks
        self.weights_version = profile.weights_version
        #: By model: the declared version, or one derived from what the engine reports.
        self.weights_versions = weights_versions(profile)
        self.abilities = profile.abilities
        self.reach = reach_of(profile.abilities)
        self.models = {model.name: model for model in profile.models}

    def set_condition(self, condition: Condition) -> None:
        self.condition = condition
        #: Why it takes no new work, or "".
        self.halted = _halt_of(condition)

    def set_load(self, load: Load) -> None:
        self.load = Load()
        self.load.CopyFrom(load)
        self.saturated_at = load.saturated_at

    def set_elsewhere(self, elsewhere: Elsewhere) -> None:
        self.elsewhere = elsewhere
        self.attempts_elsewhere = elsewhere.attempts

    @property
    def state(self) -> str:
        if self.halted or self.is_stalled:
            return self.halted or "stalled"
        return "tripped" if self.breaker.tripped else "ready"

    @property
    def hangs(self) -> bool:
        """Whether its attempts had better move."""
        return self.is_stalled or (bool(self.halted) and self.condition.frozen)

    @property
    def is_saturated(self) -> bool:
        return 0 < self.saturated_at <= self.leases + self.attempts_elsewhere

    @property
    def full(self) -> bool:
        return 0 < self.capacity <= self.leases + self.attempts_elsewhere

    def __repr__(self) -> str:
        return f"Engine({self.name!r})"


def _halt_of(condition: Condition) -> str:
    for holds, word in (
        (condition.stopping, "stopping"),
        (condition.weights_out, "weights out"),
        (condition.drained, "drained"),
        (condition.paused, "paused"),
        (condition.trouble, "unhealthy"),
    ):
        if holds:
            return word
    return ""
