"""Builds the usage figures of `GetUsage` and `GetFleet`, which therefore always agree."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from control_plane.store.usage import StoredUsage
from control_plane.teams.calendar import name_of
from control_plane.teams.usage import MAX_DAYS, Row, UsageBook
from data_plane.access.callers import Limits, read_keys
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import Failure
from tokenplane.v1.overview_pb2 import TeamStatus
from tokenplane.v1.usage_pb2 import GetUsageRequest, GetUsageResponse, TeamUsage

MAX_REPLY_ROWS = 100_000
#: The counts of a `TeamUsage`.
COUNTS = (
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "background_tokens",
    "charged_tokens",
)
_DEFAULT_DAYS = 30
# A frozen store must not make this replica miss the deadline for its part of `GetFleet`.
_OVERVIEW_SECONDS = 1.0
_SINCE_START = "so usage covers only the time since each replica started."


class _Configured:
    """What the config file says about the names and limits in a report."""

    def __init__(self, settings: AccessSettings) -> None:
        self.settings = settings
        callers = [key.caller for key in read_keys(settings)]
        self._unnamed = {each.stable_id: each.name for each in callers if each.stable_id}
        self._positions = set(self._unnamed.values())
        #: By team, its limits. A key without a team is a team.
        self.limits = {
            team.name: Limits(
                "team",
                team.name,
                tokens_per_day=team.tokens_per_day,
                tokens_per_month=team.tokens_per_month,
            )
            for team in settings.team
        }
        for caller in callers:
            if caller.limits:
                self.limits.setdefault(caller.team, caller.limits[0])

    def name_of(self, recorded: str, stable_id: str) -> str:
        """A key's current name. An unnamed key is called by its position, which can change."""
        if not stable_id:
            return recorded
        return self._unnamed.get(stable_id, stable_id if recorded in self._positions else recorded)


class _Sums:
    """Sums rows by the fields that a request asks for."""

    def __init__(self, request: GetUsageRequest, configured: _Configured) -> None:
        self._by_key, self._by_day, self._name_of = (
            request.by_key,
            not request.sum_days,
            configured.name_of,
        )
        self._sums: dict[tuple[str, str, str, str, bool], list[int]] = {}
        #: The stable ids of the keys that have no team, by name.
        self.team_ids: dict[str, str] = {}

    def add(self, day: int, rows: Sequence[Row]) -> None:
        date, sums = name_of(day) if self._by_day else "", self._sums
        for row in rows:
            team = row.team
            if row.team_id:
                self.team_ids[team := self._name_of(team, row.team_id)] = row.team_id
            key = self._name_of(row.key, row.key_id) if self._by_key else ""
            names = date, team, row.model, key, self._by_key and row.kind == "subject"
            if (total := sums.get(names)) is None:
                total = sums[names] = [0] * len(COUNTS)
            total[0] += row.requests
            total[1] += row.prompt
            total[2] += row.cached
            total[3] += row.output
            total[4] += row.background
            total[5] += row.charged
        if len(sums) > MAX_REPLY_ROWS:
            why = f"the usage has over {MAX_REPLY_ROWS:,} rows; ask for fewer days, or sum the days"
            raise Failure.invalid(why, "days")

    def rows(self) -> Iterable[TeamUsage]:
        for (day, team, model, key, is_subject), total in self._sums.items():
            yield TeamUsage(
                day=day,
                team=team,
                model=model,
                key=key,
                is_subject=is_subject,
                requests=total[0],
                prompt_tokens=total[1],
                cached_tokens=total[2],
                output_tokens=total[3],
                background_tokens=total[4],
                charged_tokens=total[5],
            )


class UsageReports:
    def __init__(self, book: UsageBook, stored: StoredUsage, access: Access) -> None:
        self._book, self._stored, self._access = book, stored, access
        self._cached: _Configured | None = None
        self._team_ids: dict[str, str] = {}

    @property
    def _configured(self) -> _Configured:
        if self._cached is None or self._cached.settings is not self._access.settings:
            self._cached = _Configured(self._access.settings)
        return self._cached

    async def usage(self, request: GetUsageRequest) -> GetUsageResponse:
        reply, sums = await self._sum(request, None)
        reply.usage.extend(sums.rows())
        return reply

    async def _sum(
        self, request: GetUsageRequest, seconds: float | None
    ) -> tuple[GetUsageResponse, _Sums]:
        """The store's usage. If that cannot be read within `seconds`, this process's own."""
        if request.days > MAX_DAYS:
            raise Failure.invalid(f"usage is kept for {MAX_DAYS} days", "days")
        after, store = self._book.today() + 1, self._stored.store
        days = range(after - (request.days or _DEFAULT_DAYS), after)
        reply = GetUsageResponse(store_is_shared=store.is_shared)
        sums = _Sums(request, self._configured)
        if not store.is_durable:
            reply.partial = f"The store is in memory, {_SINCE_START}"
        elif cause := await self._read(days, sums, seconds):
            sums = _Sums(request, self._configured)
            reply.partial = f"{cause[0].upper()}{cause[1:]}, {_SINCE_START}"
        else:
            reply.from_store = True
            if store.is_shared and (cause := self._stored.write_error):
                reply.partial = f"Other replicas' latest usage may be missing, because {cause}."
        for day in () if reply.from_store else days:
            sums.add(day, self._book.by_day.get(day, ()))
        return reply, sums

    async def _read(self, days: range, sums: _Sums, seconds: float | None) -> str:
        """Add the stored rows to `sums`. Returns why the store could not be read, or ""."""
        try:
            async with asyncio.timeout(seconds):
                async for day, rows in self._stored.rows(days):
                    sums.add(day, rows)
        except Failure as failure:
            if failure.param == "days":
                raise
            return failure.message
        except TimeoutError:
            return "the store did not answer in time"
        return ""

    async def today(self) -> tuple[defaultdict[str, TeamStatus], GetUsageResponse]:
        """Each team's usage and refusals today, and a report without rows that gives the source."""
        teams = defaultdict[str, TeamStatus](TeamStatus)
        source, sums = await self._sum(GetUsageRequest(days=1), _OVERVIEW_SECONDS)
        for row in sums.rows():
            teams[row.team].requests_today += row.requests
            teams[row.team].tokens_today += row.charged_tokens
        for name, count in self._book.refused_today.items():
            teams[name].refused_today = count
        self._team_ids = sums.team_ids
        return teams, source

    def add_limits(self, team: TeamStatus) -> None:
        """Fill in the limits and the month of a team that `today` has just returned."""
        limits = self._limits_of(team.name, self._team_ids.get(team.name, ""))
        team.tokens_per_day, team.tokens_per_month = limits.tokens_per_day, limits.tokens_per_month
        earlier = self._book.spending.earlier.get(limits.account, 0)
        team.tokens_this_month = earlier + team.tokens_today

    def _limits_of(self, team: str, stable_id: str) -> Limits:
        if limits := self._configured.limits.get(team):
            return limits
        if stable_id and (directory := self._access.directory):
            with contextlib.suppress(Failure):  # The issued key has expired or was revoked.
                if (caller := directory.key(stable_id)) and caller.limits:
                    return caller.limits[0]
        return Limits("team", team, stable_id=stable_id)
