"""A bound on all retries of a replica, so that failing engines do not multiply the load."""

_CAPACITY = 100.0
# Mandatory retries (`charge`) leave this many for optional ones (`withdraw`).
_RESERVE = 50.0
_PER_REQUEST, _PER_SECOND = 0.2, 10


class RetryBudget:
    """A token bucket of 100 retries. Each request adds a fifth of one, and each second ten."""

    def __init__(self, now: float) -> None:
        self._balance = _CAPACITY
        self._filled_at = now

    def deposit(self) -> None:
        if self._balance < _CAPACITY:
            self._balance += _PER_REQUEST

    def withdraw(self, now: float) -> bool:
        """Spend one retry. Returns False if the budget is empty."""
        self._refill(now)
        if self._balance < 1:
            return False
        self._balance -= 1
        return True

    def charge(self, now: float, retries: int = 1) -> None:
        """Count retries that are made in any case, such as those after the loss of an engine."""
        self._refill(now)
        if self._balance > _RESERVE:
            self._balance = max(self._balance - retries, _RESERVE)

    def _refill(self, now: float) -> None:
        self._balance = min(self._balance + _PER_SECOND * (now - self._filled_at), _CAPACITY)
        self._filled_at = now
