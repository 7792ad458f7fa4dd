"""The tokens that each team, key and JWT subject has been charged today and this month.

Every account is tracked, with or without a limit, so a limit that is added later counts what has
already been spent.
"""

from collections import Counter
from collections.abc import Mapping

from data_plane.access.callers import Account


class Spending:
    def __init__(self) -> None:
        #: Today, by this process.
        self.own = Counter[Account]()
        #: Today, by each other process, whether it is another replica or has exited.
        self.elsewhere: dict[Account, dict[str, int]] = {}
        #: This month before today, by all processes.
        self.earlier = Counter[Account]()

    def today(self, account: Account) -> int:
        others = self.elsewhere.get(account)
        return self.own.get(account, 0) + (sum(others.values()) if others else 0)

    def start_day(self, is_same_month: bool) -> None:
        if is_same_month:
            self.earlier.update({x: self.today(x) for x in self.own.keys() | self.elsewhere.keys()})
        else:
            self.earlier.clear()
        self.own.clear()
        self.elsewhere.clear()

    def restore(
        self, earlier: Mapping[Account, int], elsewhere: Mapping[tuple[Account, str], int]
    ) -> None:
        """Merge totals from the store. None is lowered, since the store may have lost data."""
        self.earlier |= Counter(earlier)
        for (account, writer), tokens in elsewhere.items():
            known = self.elsewhere.setdefault(account, {})
            known[writer] = max(known.get(writer, 0), tokens)
