"""What follows a failed attempt.

| The attempt ended as | Before any output               | In mid-answer                       |
|----------------------|---------------------------------|-------------------------------------|
| the client's error   | the client gets it              | the client gets it                  |
| context exceeded     | an engine with a larger context | the same                            |
| busy, shutting down  | elsewhere, or wait; not counted | the same, resumed                   |
| a missing feature    | another engine, if there is one | the same                            |
| the engine's fault   | retry, on another if possible   | resume, never on the same engine    |
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from control_plane.attempt import FAULTS, Attempt
from data_plane.transport.backoff import JitteredBackoff
from data_plane.transport.failure import Failure
from tokenplane.v1 import error_pb2 as error

if TYPE_CHECKING:
    from control_plane.job import Job

_LONGEST_BACKOFF = 5.0


def prepare(job: Job, attempt: Attempt, failure: Failure) -> float:
    """Make the job ready for its next try, and give the wait before it. Or raise its ending."""
    plane, demand, engine = job.plane, job.demand, attempt.engine
    mid_answer = job.transcript is not None and job.transcript.begun
    if mid_answer and attempt.deltas:
        demand.waiting_since = plane.clock.now()

    delay = 0.0
    if failure.reason in FAULTS:
        if mid_answer:
            demand.barred.add(engine)
        delay = _count_failure(job, attempt, failure, mid_answer)
    elif failure.reason == error.REASON_CONTEXT_EXCEEDED:
        model = engine.models.get(job.model)
        demand.least_context = (model.context_limit if model else 0) + 1
        if demand.least_context == 1 or not plane.scheduler.can_serve(demand, even_halted=False):
            raise failure
    elif failure.reason in (error.REASON_CANNOT_RESUME, error.REASON_UNSUPPORTED):
        demand.barred.add(engine)
        if not plane.scheduler.can_serve(demand, even_halted=False):
            raise failure
    elif failure.reason == error.REASON_SHUTTING_DOWN:
        demand.barred.add(engine)
        demand.waiting_since = plane.clock.now()
    elif failure.reason != error.REASON_BUSY:
        raise failure
    elif engine in demand.avoided and failure.http is not None:
        # An HTTP engine's own refusal, once again and with nowhere else to go: it gets through.
        delay = _count_failure(job, attempt, failure, mid_answer)
    elif engine in demand.avoided and not engine.halted:
        longest = plane.scheduler.settings.max_waiting_time
        if 0 <= longest < plane.clock.now() - demand.waiting_since:
            raise Failure(error.REASON_UNAVAILABLE, f"the engines were busy for {longest:g} s")
    demand.avoided.add(engine)

    if mid_answer:
        _prepare_resumption(job, attempt, failure)
        return delay
    if job.transcript:
        job.transcript.write_resume()
    if delay or failure.reason in FAULTS:
        job.retries += 1
    return delay


def _count_failure(job: Job, attempt: Attempt, failure: Failure, mid_answer: bool) -> float:
    """--max-retries bounds the failures before any output, and --max-resumptions those after."""
    plane, now = job.plane, job.plane.clock.now()
    job.demand.waiting_since = now
    if mid_answer:
        job.breaks += 1
        if attempt.deltas:
            return 0.0  # The client is watching this pause, and a first resumption is no storm.
    job.failures += 1
    if not mid_answer and job.failures >= plane.settings.max_retries:
        raise failure
    # A lost engine's requests are bounded in number, and all of them must find a new one at once.
    if failure.reason != error.REASON_ENGINE_LOST and not plane.retry_budget.withdraw(now):
        raise failure
    backoff = JitteredBackoff(plane.settings.retry_delay, _LONGEST_BACKOFF, plane.rng)
    return backoff.after(job.failures)


def _prepare_resumption(job: Job, attempt: Attempt, failure: Failure) -> None:
    assert job.transcript is not None
    settings, demand, engine = job.plane.settings, job.demand, attempt.engine

    def give_up(why: str) -> Failure:
        if failure.http is not None:
            return failure
        return Failure(failure.reason, f"{failure.message}; {why}")

    if not settings.resume:
        raise give_up("resumption is off")
    if job.breaks > settings.max_resumptions:
        raise give_up(f"the request is given up after {job.breaks} engines")
    if attempt.deltas:
        job.resumptions += 1
    try:
        job.transcript.write_resume()
    except Failure as obstacle:
        raise Failure(obstacle.reason, f"{failure.message}; {obstacle.message}") from None
    demand.resumes, demand.weights_version = True, job.transcript.weights_version
    may_come_back = engine.abilities.resumes and (engine.link.ending or engine.condition.stopping)
    if not may_come_back and not job.plane.scheduler.can_serve(demand, even_halted=True):
        raise give_up("no other engine can continue the answer")
