"""The interface of a routing policy, and its input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from random import Random

from msgspec import Struct

from control_plane.routing.bitset import TargetSet, nth, numbers_after
from control_plane.routing.demand import Demand
from control_plane.routing.target import Target
from control_plane.routing.targets import Targets


class Candidates(Struct, frozen=True):
    """The targets to choose from for one request. No method here scans the fleet."""

    targets: Targets
    demand: Demand
    #: The targets that could serve the request, including those that are full.
    eligible: TargetSet
    #: The targets to choose from. There is at least one.
    free: TargetSet
    #: The number of the target that was picked last for this model and role.
    last: int
    now: float
    rng: Random
    #: A policy appends its state updates here. They run only if the request is really sent.
    on_commit: list[Callable[[], None]]

    def next_of(self, members: TargetSet) -> Target:
        """The next member in round-robin order, which is how ties are broken."""
        return self.targets.by_number[numbers_after(members, self.last, 1)[0]]

    def any_of(self, members: TargetSet) -> Target:
        return self.targets.by_number[nth(members, self.rng.randrange(members.bit_count()))]

    def least_tokens(self, members: TargetSet) -> Target:
        return self.next_of(self.targets.counts(Target.active_tokens).least(members))


class Policy(ABC):
    #: Whether requests are held while every target has a prefill backlog, or lacks KV capacity.
    holds = False

    @abstractmethod
    def choose(self, candidates: Candidates) -> Target:
        """Pick one of `candidates.free`, without side effects. Not called if there is only one."""

    def scores(self, candidates: Candidates, targets: Iterable[Target]) -> list[float]:
        """The scores that `explain` shows. Lower is better."""
        return [target.active_tokens() for target in targets]

    def fleet_changed(self) -> None:  # noqa: B027
        """Drop state that is keyed by target numbers: an engine has joined, left or changed."""
