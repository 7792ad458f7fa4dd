"""Of two engines at random, the one with fewer active tokens."""

from control_plane.routing.ledger import Account
from control_plane.routing.policies.policy import Offer, Policy


class PowerOfTwo(Policy):
    def choose(self, offer: Offer) -> Account:
        first = offer.any_of(offer.free)
        return min(first, offer.any_of(offer.free ^ first.bit), key=Account.active_tokens)
