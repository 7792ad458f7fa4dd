"""What a policy is given, and what it has to do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from control_plane.routing.demand import Demand
from control_plane.routing.ledger import Account
from control_plane.routing.members import Members, in_turn, nth
from control_plane.routing.targets import Targets


@dataclass(slots=True)
class Offer:
    """One choice to make. No method here scans the fleet."""

    targets: Targets
    demand: Demand
    #: The engines that could serve the request, with or without room.
    eligible: Members
    #: Those to choose from. There is at least one.
    free: Members
    #: The number of the engine that was picked last for this model.
    last: int
    now: float
    rng: Random
    #: False while a route is only explained: the policy must then remember nothing.
    binding: bool

    def next_of(self, members: Members) -> Account:
        """Ties take turns."""
        return self.targets.by_number[in_turn(members, self.last, 1)[0]]

    def any_of(self, members: Members) -> Account:
        return self.targets.by_number[nth(members, self.rng.randrange(members.bit_count()))]

    def least_tokens(self, members: Members) -> Account:
        return self.next_of(self.targets.tally(Account.active_tokens).least(members))


class Policy(ABC):
    #: Whether requests wait in the queue while every engine has a prefill backlog, or no KV memory.
    holds = False

    @abstractmethod
    def choose(self, offer: Offer) -> Account:
        """One of `offer.free`. Not asked when there is only one."""

    def scores(self, offer: Offer, accounts: Iterable[Account]) -> list[float]:
        """For explaining a route. Lower is better."""
        return [account.active_tokens() for account in accounts]

    def fleet_changed(self) -> None:  # noqa: B027
        """An engine came, went or changed, and its number may now be another's."""
