"""Requests with one key stay on one engine: consistent hashing with bounded loads.

The ring is made of names, so replicas agree, and an engine that leaves moves only its own keys.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice

from xxhash import xxh3_64_intdigest

from control_plane.routing.ledger import Account
from control_plane.routing.members import Members
from control_plane.routing.policies.policy import Offer, Policy

_POINTS_PER_ENGINE = 32
_LONGEST_WALK = 32
# An engine takes this much more than the mean. The slack keeps sessions in place at light load.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 4


class Session(Policy):
    def __init__(self) -> None:
        self._rings: dict[Members, list[tuple[int, int]]] = {}

    def choose(self, offer: Offer) -> Account:
        if offer.demand.session:
            running = offer.targets.tally(Account.running).total(offer.eligible)
            bound = _LOAD_FACTOR * running / offer.eligible.bit_count() + _LOAD_SLACK
            for account in islice(self._walk(offer), _LONGEST_WALK):
                if account.bit & offer.free and account.running() < bound:
                    return account
        return offer.least_tokens(offer.free)

    def scores(self, offer: Offer, accounts: Iterable[Account]) -> list[float]:
        """Each engine's place in the key's order of preference."""
        if not offer.demand.session:
            return super().scores(offer, accounts)
        places = {account: at for at, account in enumerate(dict.fromkeys(self._walk(offer)))}
        return [places[account] for account in accounts]

    def fleet_changed(self) -> None:
        self._rings.clear()

    def _walk(self, offer: Offer) -> Iterator[Account]:
        if (ring := self._rings.get(offer.eligible)) is None:
            ring = self._rings[offer.eligible] = sorted(
                (xxh3_64_intdigest(account.engine.name.encode(), point), account.number)
                for account in offer.targets.listed(offer.eligible)
                for point in _points_of(account)
            )
        start = bisect(ring, (xxh3_64_intdigest(offer.demand.session.encode()), 0))
        for at in range(start, start + len(ring)):
            yield offer.targets.by_number[ring[at % len(ring)][1]]


def _points_of(account: Account) -> range:
    first = (account.rank or 0) * _POINTS_PER_ENGINE
    return range(first, first + _POINTS_PER_ENGINE)
