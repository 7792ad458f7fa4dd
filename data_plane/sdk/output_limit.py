"""`Request.clamp_max_tokens`, for every engine that the SDK hosts.

Only the engine knows how many tokens a prompt has. If it refuses the prompt and the limit together,
the limit is larger than what the context leaves, so it is the context that will end the answer. The
attempt then runs again without a limit. If that is refused too, the prompt itself is too long.
"""

from data_plane.contract.failure import Failure
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED


async def generate_within_context(engine: Engine, attempt: Attempt) -> None:
    try:
        await engine.generate(attempt)
        return
    except Failure as failure:
        if not can_drop_limit(attempt, failure):
            raise
    attempt.sampling.ClearField("max_tokens")
    attempt.sampling.ClearField("max_completion_tokens")
    await engine.generate(attempt)


def can_drop_limit(attempt: Attempt, failure: Failure) -> bool:
    """Whether an attempt that failed this way should run again without its output limit."""
    request = attempt.request
    return (
        failure.reason == REASON_CONTEXT_EXCEEDED
        and request.clamp_max_tokens
        and request.HasField("chat")
        and attempt.max_tokens is not None
        and not attempt.answered
    )
