"""Each engine in turn."""

from collections.abc import Iterable

from control_plane.routing.ledger import Account
from control_plane.routing.members import in_turn
from control_plane.routing.policies.policy import Offer, Policy


class RoundRobin(Policy):
    def choose(self, offer: Offer) -> Account:
        return offer.next_of(offer.free)

    def scores(self, offer: Offer, accounts: Iterable[Account]) -> list[float]:
        """How many turns each is away."""
        order = in_turn(offer.eligible, offer.last, offer.eligible.bit_count())
        turns = {number: turn for turn, number in enumerate(order)}
        return [turns[account.number] for account in accounts]
