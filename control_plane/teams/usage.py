"""This replica's usage counts, by day, team and model."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import date, timedelta

from tokenplane.v1.usage_pb2 import TeamUsage

DAY_SECONDS = 86_400
MAX_DAYS = 400
# Past this many rows, the oldest days are forgotten.
_MAX_ROWS = 100_000

#: A team and a model.
Payer = tuple[str, str]
#: Requests, and prompt, cached and output tokens.
Counts = list[int]


class UsageBook:
    """Usage by day, where a day is the number of UTC days since 1970. `wall` gives Unix time."""

    def __init__(self, wall: Callable[[], float]) -> None:
        self.wall = wall
        self.days: dict[int, dict[Payer, Counts]] = {}
        #: The rows that changed since they were last written to the store. None without a store.
        self.dirty: set[tuple[int, Payer]] | None = None
        #: By team, the requests that a limit has refused today.
        self.refused_today = Counter[str]()
        #: The requests refused since this replica started, by team and limit.
        self.refusals = Counter[tuple[str, str]]()
        #: For each team and other replica: the latest reported day, and the tokens used on that
        #: day.
        self.elsewhere: dict[str, dict[str, tuple[int, int]]] = {}
        self._forgotten: dict[Payer, Counts] = {}
        self._tokens_today: dict[str, int] = {}
        self._day = -1

    def today(self) -> int:
        """The current day. It never decreases, even if the wall clock is set back."""
        if (day := int(self.wall() // DAY_SECONDS)) > self._day:
            self._day, self.days[day], self._tokens_today = day, {}, {}
            self.refused_today.clear()
            self.elsewhere.clear()
            self._forget_old_days()
        return self._day

    def add(self, team: str, model: str, prompt: int, cached: int, output: int) -> None:
        rows = self.days[day := self.today()]
        if (counts := rows.get(payer := (team, model))) is None:
            counts = rows[payer] = [0, 0, 0, 0]
        counts[0] += 1
        counts[1] += prompt
        counts[2] += cached
        counts[3] += output
        self._tokens_today[team] = self._tokens_today.get(team, 0) + prompt + output
        if self.dirty is not None:
            self.dirty.add((day, payer))

    def note_refusal(self, team: str, limit: str) -> None:
        self.today()
        self.refused_today[team] += 1
        self.refusals[team, limit] += 1

    def tokens_today(self, team: str) -> int:
        self.today()
        return self._tokens_today.get(team, 0)

    def tokens_elsewhere(self, team: str) -> int:
        today = self.today()
        return sum(tokens for day, tokens in self.elsewhere.get(team, {}).values() if day == today)

    def rows(self, days: range) -> Iterator[TeamUsage]:
        for day in days:
            for payer, counts in self.days.get(day, {}).items():
                yield row_of(day, payer, counts)

    def since_start(self) -> Iterator[tuple[Payer, Counts]]:
        """All usage since this replica started. A payer may appear more than once."""
        for rows in (self._forgotten, *self.days.values()):
            yield from rows.items()

    def _forget_old_days(self) -> None:
        while len(self.days) > MAX_DAYS or sum(map(len, self.days.values())) > _MAX_ROWS:
            for payer, counts in self.days.pop(next(iter(self.days))).items():
                before = self._forgotten.get(payer, [0, 0, 0, 0])
                self._forgotten[payer] = [a + b for a, b in zip(before, counts, strict=True)]


def name_of(day: int) -> str:
    return (date(1970, 1, 1) + timedelta(day)).isoformat()


def row_of(day: int, payer: Payer, counts: Counts) -> TeamUsage:
    requests, prompt, cached, output = counts
    return TeamUsage(
        day=name_of(day),
        team=payer[0],
        model=payer[1],
        requests=requests,
        prompt_tokens=prompt,
        cached_tokens=cached,
        output_tokens=output,
    )
