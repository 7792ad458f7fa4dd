"""From a model's name to its pool, with a wait for a fleet that is not there yet."""

from control_plane.fleet.registry import Pool
from control_plane.jobs.catalog import Catalog
from control_plane.jobs.context import JobContext
from control_plane.jobs.job import Job
from control_plane.jobs.records import State
from control_plane.routing.routes import Choices
from control_plane.settings import RouteSettings
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Timer
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE

# After a start, the engines of an unknown model may just be slower to reconnect than the others.
_SETTLING_SECONDS = 2.0


class ModelWait:
    def __init__(self, context: JobContext, catalog: Catalog) -> None:
        self._context, self._catalog = context, catalog
        self.waiting: dict[Job, Timer] = {}
        context.clock.call_later(_SETTLING_SECONDS, self._settle)

    def enter(self, job: Job) -> None:
        """Call `job.route` now or when its model has come, or else `job.fail`."""
        try:
            pool = self._pool_for(job)
        except Failure as failure:
            job.fail(failure)
            return
        if pool is not None:
            self.leave(job)
            job.route(pool)
        elif job.state is State.ARRIVED:
            job.move_to(State.WAITING_FOR_MODEL)
            job.queued(True)
            longest = self._context.scheduler.settings.max_waiting_time
            if longest < 0:
                longest = self._context.settings.request_timeout_secs
            why = f"no engine of {job.asked_model[:200]!r} is up: none came within {longest:g} s"
            self.waiting[job] = self._context.clock.call_later(
                longest, lambda: job.fail(Failure(REASON_UNAVAILABLE, why))
            )

    def leave(self, job: Job) -> None:
        if timer := self.waiting.pop(job, None):
            timer.cancel()

    def look_again(self) -> None:
        for job in list(self.waiting):
            if job in self.waiting:
                job.guard(self.enter, job)

    def _pool_for(self, job: Job) -> Pool | None:
        context, catalog, name = self._context, self._catalog, job.asked_model
        if job.is_bound_to_weights:
            # A moved answer waits for its own model, whose engines may still be on their way here.
            pool = context.registry.find(name)
            is_open_to_it = job.caller.models is None and not (pool and pool.is_outside)
            if job.was_admitted or (is_open_to_it and (pool or name not in catalog.routes)):
                return pool
        elif job.request.relay.method:  # It is about a response that the caller owns.
            return context.registry.find(name)
        found = catalog.find(name, job.caller)
        if not isinstance(found, RouteSettings):
            return found
        if job.choices is None or job.choices.route is not found:
            job.follow(
                Choices(found, job.request, context.registry, context.scheduler, context.rng)
            )
        assert job.choices is not None
        return job.choices.first(may_be_down=catalog.is_settled and not job.is_bound_to_weights)

    def _settle(self) -> None:
        self._catalog.is_settled = True
        self.look_again()
