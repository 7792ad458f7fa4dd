"""What the sidecar's attempts take of their process's budget."""

from data_plane.contract.failure import Failure
from data_plane.contract.requests import generation_of
from data_plane.runtime.budget import Budget
from data_plane.sdk.attempt import Attempt
from tokenplane.v1.error_pb2 import REASON_BUSY

# The frame that brought it, its JSON, and the body on its way out.
_COPIES = 3
_OWNER = "sidecars"
_REST_SECONDS = 0.25


def take_memory(budget: Budget, attempt: Attempt, size: int) -> int:
    """Gives the bytes for `give_back`. Raises Failure.

    In a router, waiting requests may have filled the budget, and only their running empties it.
    So half of it is always open to the sidecars, and one attempt is never kept waiting alone.
    """
    request, copies = attempt.request, _COPIES
    if attempt.leg is not None or attempt.resume is not None:  # Each sample has a body of its own.
        copies += max(generation_of(request).sampling.n, 1) - 1
    size *= copies
    if size > budget.limit and copies > _COPIES:
        raise budget.too_large(size)
    if budget.used + size > budget.limit:
        held = budget.held_by(_OWNER)
        if held and held + size > budget.limit / 2:
            raise Failure(REASON_BUSY, budget.spent().message, retry_after=_REST_SECONDS)
    budget.add(_OWNER, size)
    return size


def give_back(budget: Budget, size: int) -> None:
    budget.add(_OWNER, -size)
