"""Any engine, at random."""

from collections.abc import Iterable

from control_plane.routing.ledger import Account
from control_plane.routing.policies.policy import Offer, Policy


class AtRandom(Policy):
    def choose(self, offer: Offer) -> Account:
        return offer.any_of(offer.free)

    def scores(self, offer: Offer, accounts: Iterable[Account]) -> list[float]:
        return [0 for _ in accounts]
