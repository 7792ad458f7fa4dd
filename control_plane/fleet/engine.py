"""An attached engine, as one replica sees it.

Each group of fields has one writer. `membership.py` sets what the engine reports, the health
package publishes `health`, and leases maintain the load.
"""

import math

from msgspec import Struct

from control_plane.fleet.link import Link
from data_plane.contract.resume_capability import resume_capability_of
from data_plane.contract.weights import weights_versions
from tokenplane.v1.engine_pb2 import Elsewhere, Hello
from tokenplane.v1.profile_pb2 import ROLE_MIXED, Condition, Load, Profile

#: A request waits out an engine's Retry-After of up to so many seconds. A longer one is passed on.
SHORT_COOLDOWN = 2.0


class Health(Struct, frozen=True):
    """The health package's verdicts on an engine."""

    #: The circuit breaker is open. The engine gets one request as a probe at `probe_at`.
    tripped: bool = False
    probe_at: float = 0.0
    #: The engine is suspiciously silent, and gets work only if no other engine can take it.
    degraded: bool = False
    #: It seems to hang.
    stalled: bool = False
    #: The engine has answered "busy", and gets nothing new before this time.
    busy_until: float = 0.0
    #: The number of attempts at which requests begin to queue inside it, or 0.
    saturated_at: int = 0
    #: How many of its attempts are suspected of crashing engines.
    suspects: int = 0
    #: When it last became healthy again, as it does after a restart behind its sidecar.
    recovered_at: float = -math.inf


class Engine:
    """Lives as long as its link. An engine that attaches again is a new `Engine`."""

    def __init__(self, profile: Profile, link: Link, now: float, hello: Hello) -> None:
        self.link = link
        self.name = profile.name
        self.attached_at = now
        #: Whether it acknowledges a poison trial before it starts to run it.
        self.confirms_trials = hello.confirms_trials
        #: Whether the link leads to a sidecar, so that the engine can outlive the link.
        self.is_sidecar = hello.is_sidecar
        #: Whether it was attached to any replica before this link, or None if it does not say.
        self.has_attached = hello.has_attached if hello.HasField("has_attached") else None
        self.health = Health()
        #: This replica's attempts on it, and their prompt and expected output tokens.
        self.leases = self.active_tokens = 0
        #: How many of those attempts are background work that can be preempted.
        self.background = 0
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
        self.resume_capability = resume_capability_of(profile.abilities)
        self.models = {model.name: model for model in profile.models}

    def set_condition(self, condition: Condition) -> None:
        self.condition = condition
        #: Why it is out of service, such as "drained", or "" if it accepts new work.
        self.halted = _halt_reason(condition)

    def set_load(self, load: Load) -> None:
        self.load = Load()
        self.load.CopyFrom(load)

    def set_elsewhere(self, elsewhere: Elsewhere) -> None:
        #: The load that the other replicas put on it.
        self.elsewhere = elsewhere
        self.attempts_elsewhere = elsewhere.attempts
        self._interactive_elsewhere = max(elsewhere.attempts - elsewhere.background.attempts, 0)

    @property
    def state(self) -> str:
        if self.halted or self.health.stalled:
            return self.halted or "stalled"
        return "tripped" if self.health.tripped else "ready"

    @property
    def hangs(self) -> bool:
        """Whether its requests should get a second attempt on another engine."""
        return self.health.stalled or (bool(self.halted) and self.condition.frozen)

    @property
    def up_since(self) -> float:
        return max(self.attached_at, self.health.recovered_at)

    @property
    def is_saturated(self) -> bool:
        limit = self.health.saturated_at
        return 0 < limit <= self.leases - self.background + self._interactive_elsewhere

    @property
    def full(self) -> bool:
        """Whether it has no slot for an interactive request, even after preemption."""
        return 0 < self.capacity <= self.leases - self.background + self._interactive_elsewhere

    def __repr__(self) -> str:
        return f"Engine({self.name!r})"


def _halt_reason(condition: Condition) -> str:
    for applies, reason in (
        (condition.stopping, "stopping"),
        (condition.weights_out, "weights out"),
        (condition.drained, "drained"),
        (condition.paused, "paused"),
        (condition.trouble, "unhealthy"),
    ):
        if applies:
            return reason
    return ""
