"""Three published rules, with the same ledger and prefix index as cache_aware.

Each looks at every engine, sends a request at once, and takes ties in turn.
"""

from control_plane.routing.ledger import Account
from control_plane.routing.members import in_turn
from control_plane.routing.policies.policy import Offer, Policy


class Smg(Policy):
    """The best prefix match, unless it is poor or loads are far apart: then the least busy."""

    def choose(self, offer: Offer) -> Account:
        accounts, demand = _all(offer), offer.demand
        least_busy = min(accounts, key=Account.running)
        least, most = least_busy.running(), max(map(Account.running, accounts))
        if most - least > 64 and most > 1.5 * least:
            return least_busy
        best = min(accounts, key=lambda each: (each.uncached_tokens(demand), each.running()))
        return best if 1 - best.uncached_tokens(demand) / demand.prompt_tokens > 0.3 else least_busy


class Dynamo(Policy):
    """Least queued prefill + uncached + active tokens."""

    def choose(self, offer: Offer) -> Account:
        return min(_all(offer), key=lambda each: _prefill(each, offer) + each.active_tokens())


class LMetric(Policy):
    """Least (queued + uncached prefill tokens) x (running requests + 1)."""

    def choose(self, offer: Offer) -> Account:
        return min(_all(offer), key=lambda each: _prefill(each, offer) * (each.running() + 1))


def _all(offer: Offer) -> list[Account]:
    numbers = in_turn(offer.free, offer.last, offer.free.bit_count())
    return [offer.targets.by_number[number] for number in numbers]


def _prefill(account: Account, offer: Offer) -> int:
    return account.backlog.tokens + account.uncached_tokens(offer.demand)
