"""Turns a failed attempt into the job's next attempt, or into its final error.

`recovery.decide` is the table of rules. `Retries` gathers its input from the job's earlier
failures, and then checks that the retry is possible: the answer can be continued, a suitable engine
exists, and the retry budget allows it.
"""

from typing import NamedTuple

from msgspec.structs import replace

from control_plane.fleet.engine import Engine
from control_plane.jobs import recovery
from control_plane.jobs.attempt import Attempt
from control_plane.jobs.context import JobContext
from control_plane.jobs.continuity import Continuity
from control_plane.jobs.records import JobRecord
from control_plane.jobs.recovery import Retry, Situation
from control_plane.routing.demand import Demand
from data_plane.contract.failure import Failure
from data_plane.contract.resume_capability import REGENERATE_ONLY
from data_plane.runtime.backoff import Backoff, JitteredWait
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_ENGINE_LOST, REASON_SHUTTING_DOWN

_MAX_BACKOFF = 5.0
_BYSTANDER_DELTAS, _BYSTANDER_SECONDS = 4, 10.0


class NextAttempt(NamedTuple):
    demand: Demand
    #: The seconds to wait first. None if the failure does not call for a backoff.
    backoff: float | None
    #: Whether --max-waiting-time starts again.
    restarts_wait: bool
    #: Whether the failed attempt added to the answer.
    is_resumption: bool


class Retries:
    """One job's failures on one model."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._failures = self._breaks = self._outages = 0
        self._tried: set[Engine] = set()
        #: The tried engines that were merely full. They are as good as any once they have a slot.
        self._found_full: set[Engine] = set()
        #: tenacity "sleeps" by appending the delay here.
        self._delays: list[float] = []
        self._backoff: Backoff | None = None

    def after(
        self, attempt: Attempt, failure: Failure, continuity: Continuity | None
    ) -> NextAttempt | Failure:
        """`continuity` is None for a unary request."""
        if self._was_bystander(attempt, failure):
            self._failures = self._breaks = 0
        situation = self._situation(attempt, failure)
        retry = recovery.decide(situation, self._context.settings)
        if isinstance(retry, Failure):
            return retry
        demand = self._narrow(attempt, failure, retry)
        if continuity is not None:
            try:
                continuity.note_failure(attempt.engine, failure)
                demand = continuity.after_interruption(
                    demand, interrupted_here=attempt.job.past_deltas > 0
                )
            except Failure as cause:
                return Failure(cause.reason, f"{failure.message}; {cause.message}")
        if obstacle := self._obstacle(demand, attempt.engine, retry, situation):
            return obstacle
        self._failures += retry.is_failure
        self._breaks += retry.is_break
        backoff = self._next_backoff(failure) if retry.is_failure else None
        is_resumption = situation.mid_answer and situation.progressed
        return NextAttempt(demand, backoff, retry.restarts_wait, is_resumption)

    def _was_bystander(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether the attempt was well under way when its engine died, so is not the cause."""
        context, has_streamed = self._context, attempt.deltas >= _BYSTANDER_DELTAS
        if failure.reason != REASON_ENGINE_LOST:
            return False
        if context.clock.now() - attempt.began_at >= _BYSTANDER_SECONDS:
            return has_streamed or (attempt.is_silent and attempt.outage is not None)
        return has_streamed and context.health.trials.is_fleet_unstable(attempt.health)

    def _situation(self, attempt: Attempt, failure: Failure) -> Situation:
        context, job, engine = self._context, attempt.job, attempt.engine
        model = engine.models.get(job.model)
        limit = context.scheduler.settings.queue_time_limit
        overdue = limit < context.clock.now() - job.waits.since
        return Situation(
            failure,
            mid_answer=job.transcript is not None and job.transcript.begun,
            progressed=attempt.deltas > 0,
            failures=self._failures,
            breaks=self._breaks,
            again=engine in self._tried,
            context_limit=model.context_limit if model else 0,
            overdue_after=limit if overdue and not engine.halted else None,
        )

    def _narrow(self, attempt: Attempt, failure: Failure, retry: Retry) -> Demand:
        engine, demand = attempt.engine, attempt.job.demand
        self._tried.add(engine)
        if failure.reason != REASON_BUSY:
            self._found_full.discard(engine)
        elif failure.http is None:  # Not an upstream's own 429.
            self._found_full.add(engine)
        avoided = self._tried - self._found_full
        if attempt.outage or failure.reason == REASON_SHUTTING_DOWN:
            self._outages += 1
            # In a rolling restart, an engine that has not restarted yet would lose the work again.
            if self._outages > 1 and not retry.is_break and (restarted := _restarted(attempt)):
                avoided = set(demand.pool.engines) - restarted
        return replace(
            demand,
            avoided=frozenset(avoided),
            barred=demand.barred | {engine} if retry.bars_engine else demand.barred,
            min_context=max(demand.min_context, retry.min_context),
        )

    def _obstacle(
        self, demand: Demand, engine: Engine, retry: Retry, situation: Situation
    ) -> Failure | None:
        """The error to end with if the retry is not possible. Otherwise, spends the budget."""
        context, failure = self._context, situation.failure
        can_serve = context.routing.eligibility.can_serve
        if situation.mid_answer:
            is_gone = engine.link.ending is not None or engine.condition.stopping
            may_return = is_gone and not retry.needs_another_engine
            if not (may_return or can_serve(demand, even_halted=True)):
                return recovery.given_up(failure, "no other engine can continue the answer")
        if retry.needs_another_engine and not can_serve(demand, even_halted=False):
            return failure
        if not retry.needs_budget:
            context.retry_budget.charge(context.clock.now())
        elif not context.retry_budget.withdraw(context.clock.now()):
            return failure
        return None

    def _next_backoff(self, failure: Failure) -> float:
        if self._backoff is None:
            wait = JitteredWait(self._context.settings.retry_delay, _MAX_BACKOFF, self._context.rng)
            self._backoff = Backoff(wait, self._delays.append)
        self._backoff.failed(failure)
        return self._delays.pop()


def _restarted(attempt: Attempt) -> set[Engine]:
    """The engines in service that have come up since the attempt's request arrived."""
    job = attempt.job
    return {x for x in job.demand.pool.engines if x.up_since > job.arrived_at and not x.halted}


def hung_engines(demand: Demand) -> frozenset[Engine]:
    return frozenset(each for each in demand.pool.engines if each.hangs)


def can_move(job: JobRecord, context: JobContext) -> bool:
    """Whether an engine that does not hang could take over a job's answer."""
    demand, transcript = job.demand, job.transcript
    barred = demand.barred | hung_engines(demand)
    demand = replace(demand, barred=barred, resume_capability=REGENERATE_ONLY)
    if transcript:
        if transcript.begun and not (context.settings.resume and transcript.is_resumable):
            return False
        demand = replace(demand, weights_version=transcript.weights_version)
    return context.routing.eligibility.can_serve(demand, even_halted=False)
