"""Whose fault an HTTP engine's 500 is.

SGLang and llama.cpp answer 500 to some bad requests, such as a broken regular expression, and
nothing in the reply tells that from a fault of their own. So the request is tried again as usual,
and the engine is blamed only when another engine answers it.
"""

from control_plane.fleet.engine import Engine
from data_plane.contract.failure import Failure


def may_be_the_requests_fault(failure: Failure) -> bool:
    """Whether an engine has answered 500 in its API's own form. A crash leaves no such body."""
    return failure.http is not None and failure.http.status == 500 and bool(failure.http.body)


def blame(maybe_at_fault: list[Engine], answered_by: Engine, now: float, limit: int) -> None:
    """The request has proved to be sound. This empties `maybe_at_fault`."""
    while maybe_at_fault:
        if (engine := maybe_at_fault.pop()) is not answered_by:
            engine.breaker.failed(now, limit)
