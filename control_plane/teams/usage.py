"""The usage that this process has counted, by day, key and model. `store/usage.py` saves it."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice

from msgspec import Struct

from control_plane.teams.calendar import DAY_SECONDS, month_of
from control_plane.teams.spending import Spending
from data_plane.access.callers import Account, Caller

MAX_DAYS = 400
#: A day's rows are saved in chunks of this size, in the order in which they were created.
CHUNK_ROWS = 64
# Past this many rows, the oldest days are dropped from memory.
_MAX_ROWS = 100_000

#: Requests, and prompt, cached and output tokens, by team and model.
Totals = dict[tuple[str, str], list[int]]


class Row(Struct, array_like=True, gc=False):
    """What one key or subject used of one model on one day. The field order is a stored format."""

    team: str
    #: `Caller.stable_owner`.
    team_id: str
    #: `Caller.kind`, `name` and `stable_id`. Rows from release 0.2.0 have no name.
    kind: str
    key: str
    key_id: str
    model: str
    requests: int = 0
    prompt: int = 0
    cached: int = 0
    output: int = 0
    background: int = 0
    charged: int = 0

    @property
    def accounts(self) -> tuple[Account, Account]:
        # In a row from 0.2.0, the team may be a key that has no team.
        own = self.key_id or self.key or self.team
        return ("team", self.team_id or self.team), (self.kind, own)


class UsageBook:
    """Usage by day. `wall` gives Unix time."""

    def __init__(self, wall: Callable[[], float]) -> None:
        self.wall = wall
        self.by_day: dict[int, list[Row]] = {}
        #: The day and number of each chunk that has changed since it was saved.
        self.dirty: set[tuple[int, int]] = set()
        #: Call `today` before reading it, which starts a new day if one is due.
        self.spending = Spending()
        #: By team, the requests that a limit has refused today.
        self.refused_today = Counter[str]()
        #: The requests refused since this replica started, by team and limit.
        self.refusals = Counter[tuple[str, str]]()
        self._index: dict[tuple[str, ...], tuple[Row, tuple[int, int], Account, Account]] = {}
        self._before_today: Totals = {}
        self._day = -1

    def today(self) -> int:
        """The current day. It never decreases, even if the wall clock is set back."""
        if (day := int(self.wall() // DAY_SECONDS)) > self._day:
            _add_to(self._before_today, self.by_day.get(self._day, ()))
            self.spending.start_day(is_same_month=self._day in month_of(day))
            self._day, self.by_day[day], self._index = day, [], {}
            self.refused_today.clear()
            self._drop_old_days()
        return self._day

    def add(
        self,
        caller: Caller,
        model: str,
        tokens: tuple[int, int, int],
        charged: int,
        is_background: bool = False,
    ) -> None:
        """Count a request with its prompt, cached and output `tokens`."""
        day = self.today()
        names = caller.team, caller.stable_owner, caller.kind, caller.name, caller.stable_id, model
        if (entry := self._index.get(names)) is None:
            rows, row = self.by_day[day], Row(*names)
            entry = self._index[names] = row, (day, len(rows) // CHUNK_ROWS), *row.accounts
            rows.append(row)
        row, chunk, team, own = entry
        prompt, cached, output = tokens
        row.requests += 1
        row.prompt += prompt
        row.cached += cached
        row.output += output
        row.charged += charged
        if is_background:
            row.background += prompt + output
        self.dirty.add(chunk)
        spent = self.spending.own
        spent[team] += charged
        spent[own] += charged

    def note_refusal(self, team: str, limit: str) -> None:
        self.today()
        self.refused_today[team] += 1
        self.refusals[team, limit] += 1

    def chunk(self, day: int, number: int) -> list[Row]:
        return self.by_day.get(day, [])[number * CHUNK_ROWS : (number + 1) * CHUNK_ROWS]

    def mark_all_dirty(self) -> None:
        for day, rows in self.by_day.items():
            self.dirty.update((day, at // CHUNK_ROWS) for at in range(0, len(rows), CHUNK_ROWS))

    def since_start(self) -> Totals:
        """All usage since this process started."""
        totals = {payer: list(counts) for payer, counts in self._before_today.items()}
        _add_to(totals, self.by_day.get(self._day, ()))
        return totals

    def _drop_old_days(self) -> None:
        # Yesterday stays, because its last rows may not be saved yet.
        for day in list(islice(self.by_day, max(len(self.by_day) - 2, 0))):
            if len(self.by_day) > MAX_DAYS or sum(map(len, self.by_day.values())) > _MAX_ROWS:
                del self.by_day[day]
        self.dirty -= {chunk for chunk in self.dirty if chunk[0] not in self.by_day}


def _add_to(totals: Totals, rows: Iterable[Row]) -> None:
    for row in rows:
        counts = totals.setdefault((row.team, row.model), [0, 0, 0, 0])
        counts[0] += row.requests
        counts[1] += row.prompt
        counts[2] += row.cached
        counts[3] += row.output
