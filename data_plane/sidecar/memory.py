"""Charges each attempt's request buffers to the process's memory budget."""

from data_plane.contract.failure import Failure
from data_plane.contract.requests import generation_of
from data_plane.runtime.budget import Budget
from data_plane.sdk.attempt import Attempt
from tokenplane.v1.error_pb2 import REASON_BUSY

# A request exists three times: as the incoming frame, as JSON, and as the outgoing body.
_COPIES = 3
_OWNER = "sidecars"
_RETRY_AFTER_SECONDS = 0.25


def reserve_memory(budget: Budget, attempt: Attempt, size: int) -> int:
    """Charge an attempt, and return the bytes to pass to `release_memory`. Raises Failure.

    Inside a router, queued requests may have filled the budget, and only running them frees it. To
    avoid that deadlock, sidecars may always use half of the budget, and may always run one attempt.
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
            raise Failure(REASON_BUSY, budget.spent().message, retry_after=_RETRY_AFTER_SECONDS)
    budget.add(_OWNER, size)
    return size


def release_memory(budget: Budget, size: int) -> None:
    budget.add(_OWNER, -size)
