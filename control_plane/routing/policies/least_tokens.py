"""The engine with the fewest active tokens: prompts, and the output that is expected."""

from control_plane.routing.ledger import Account
from control_plane.routing.policies.policy import Offer, Policy


class LeastTokens(Policy):
    def choose(self, offer: Offer) -> Account:
        return offer.least_tokens(offer.free)
