"""UTC days and months. A day is represented by the number of days since 1970."""

from datetime import date, timedelta
from functools import lru_cache

DAY_SECONDS = 86_400
_EPOCH = date(1970, 1, 1)


def name_of(day: int) -> str:
    """The ISO date, such as 2026-01-31."""
    return (_EPOCH + timedelta(day)).isoformat()


@lru_cache(maxsize=4)
def month_of(day: int) -> range:
    """The days of the month that contains `day`."""
    first = (_EPOCH + timedelta(day)).replace(day=1)
    following = (first + timedelta(31)).replace(day=1)
    return range((first - _EPOCH).days, (following - _EPOCH).days)
