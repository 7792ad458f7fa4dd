"""The circuit breaker of one engine."""

_FIRST_REST = 1.0
_LONGEST_REST = 30.0


class Breaker:
    """Trips after faults in a row, then lets one request probe the engine after each rest.

    Clients' errors and "busy" never come here: they neither trip nor reset it.
    """

    __slots__ = ("_faults", "_rest", "_rest_until", "tripped")

    def __init__(self) -> None:
        self.tripped = False
        self._faults = 0
        self._rest = _FIRST_REST
        self._rest_until = 0.0

    def admits(self, now: float) -> bool:
        return not self.tripped or now >= self._rest_until

    def tried(self, now: float) -> None:
        if self.tripped and now >= self._rest_until:
            self._rest = min(self._rest * 2, _LONGEST_REST)
            self._rest_until = now + self._rest

    def succeeded(self) -> None:
        self.tripped = False
        self._faults = 0

    def failed(self, now: float, threshold: int) -> None:
        self._faults += 1
        if not self.tripped and self._faults >= threshold:
            self.tripped = True
            self._rest = _FIRST_REST
            self._rest_until = now + self._rest
