"""The rules for what follows a failed attempt.

`decide` reads a `Situation`, looks its reason up in `_RULES`, and returns a `Retry` or the failure
that ends the job. It changes nothing: `retries.py` carries the decision out.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from control_plane.fleet.engine import SHORT_COOLDOWN
from control_plane.health.events import ENGINE_FAULTS
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from tokenplane.v1 import error_pb2 as error


class Situation(NamedTuple):
    failure: Failure
    #: Whether the client has part of the answer, and whether this attempt added to it.
    mid_answer: bool = False
    progressed: bool = False
    #: The earlier attempts that failed without output, and the earlier faults in mid-answer.
    failures: int = 0
    breaks: int = 0
    #: Whether this engine has failed or refused the job before.
    again: bool = False
    #: The engine's context limit for the model, or 0 if it is not known.
    context_limit: int = 0
    #: --max-waiting-time, if the job has waited longer than that and the engine is in service.
    overdue_after: float | None = None


class Retry(NamedTuple):
    """The job goes back to the queue. It avoids the engine if any other could take it."""

    #: Never use the engine again.
    bars_engine: bool = False
    #: Use only engines whose context has at least this size.
    min_context: int = 0
    #: End with the attempt's failure, and do not wait, unless such an engine is in service.
    needs_another_engine: bool = False
    #: Count --max-waiting-time from now.
    restarts_wait: bool = False
    #: Count a failure against --max-retries, and back off.
    is_failure: bool = False
    #: Count a break against --max-resumptions.
    is_break: bool = False
    #: End with the attempt's failure if the retry budget is spent.
    needs_budget: bool = False


Decision = Retry | Failure


def decide(situation: Situation, settings: ControlSettings) -> Decision:
    rule = _RULES.get(situation.failure.reason)
    decision = rule(situation, settings) if rule else situation.failure
    if isinstance(decision, Failure) or not situation.mid_answer:
        return decision
    breaks = situation.breaks + decision.is_break
    if not settings.resume:
        return given_up(situation.failure, "resumption is off")
    if breaks > settings.max_resumptions:
        return given_up(situation.failure, f"the request is given up after {breaks} engines")
    return decision._replace(restarts_wait=True) if situation.progressed else decision


def given_up(failure: Failure, why: str) -> Failure:
    """Add the reason to a failure, unless it is an upstream's reply, which stays unchanged."""
    if failure.http is not None:
        return failure
    return Failure(failure.reason, f"{failure.message}; {why}")


def _after_fault(situation: Situation, settings: ControlSettings) -> Decision:
    """Retry, on another engine if possible. An answer never resumes on the engine that broke."""
    decision = _within_limits(situation, settings)
    if isinstance(decision, Retry) and situation.mid_answer:
        return decision._replace(bars_engine=True)
    return decision


def _after_overflow(situation: Situation, settings: ControlSettings) -> Decision:
    """Try an engine with a larger context."""
    if not situation.context_limit:
        return situation.failure
    return Retry(min_context=situation.context_limit + 1, needs_another_engine=True)


def _after_missing_feature(situation: Situation, settings: ControlSettings) -> Decision:
    return Retry(bars_engine=True, needs_another_engine=True)


def _after_shutdown(situation: Situation, settings: ControlSettings) -> Decision:
    return Retry(bars_engine=True, restarts_wait=True)


def _after_busy(situation: Situation, settings: ControlSettings) -> Decision:
    """Go elsewhere, or wait. "Busy" counts as a failure only if the same engine repeats it."""
    if situation.failure.retry_after > SHORT_COOLDOWN and not situation.mid_answer:
        return Retry(bars_engine=True, needs_another_engine=True)
    if situation.again and situation.failure.http is not None:
        return _within_limits(
            situation, settings
        )  # In the end the client gets the engine's own 429.
    if situation.again and situation.overdue_after is not None:
        why = f"the engines were busy for {situation.overdue_after:g} s"
        return Failure(error.REASON_UNAVAILABLE, why)
    return Retry()


def _within_limits(situation: Situation, settings: ControlSettings) -> Decision:
    """--max-retries bounds the failures before any output, and --max-resumptions those after."""
    if situation.mid_answer and situation.progressed:
        # The client is watching this pause, so there is no backoff.
        return Retry(restarts_wait=True, is_break=True)
    if not situation.mid_answer and situation.failures + 1 >= settings.max_retries:
        return situation.failure
    return Retry(
        restarts_wait=True,
        is_failure=True,
        is_break=situation.mid_answer,
        # A lost engine's requests are bounded in number, and all must find a new engine at once.
        needs_budget=situation.failure.reason != error.REASON_ENGINE_LOST,
    )


# Any other reason is the client's error, and the client gets it.
_RULES: Mapping[int, Callable[[Situation, ControlSettings], Decision]] = MappingProxyType(
    {
        **dict.fromkeys(ENGINE_FAULTS, _after_fault),
        error.REASON_CONTEXT_EXCEEDED: _after_overflow,
        error.REASON_UNSUPPORTED: _after_missing_feature,
        error.REASON_CANNOT_RESUME: _after_missing_feature,
        error.REASON_SHUTTING_DOWN: _after_shutdown,
        error.REASON_BUSY: _after_busy,
        # The router's own preemptions do not come here: see `background.py`.
        error.REASON_PREEMPTED: _after_busy,
    }
)
