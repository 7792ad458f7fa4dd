"""From a model's name to its pool, with a wait for a fleet that is not there yet."""

from control_plane.fleet.registry import Pool
from control_plane.jobs.context import JobContext
from control_plane.jobs.job import Job
from control_plane.jobs.records import State
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Timer
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE, REASON_UNKNOWN_MODEL

# After a start, the engines of an unknown model may just be slower to reconnect than the others.
_SETTLING_SECONDS = 2.0


class ModelWait:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._settled = False
        self.waiting: dict[Job, Timer] = {}
        context.clock.call_later(_SETTLING_SECONDS, self._settle)

    def find(self, model: str) -> Pool | None:
        """The model's pool, or None if it may yet come. Raises Failure if it will not."""
        registry, fallback = self._context.registry, self._context.settings.default_model
        unnamed = model in ("", "default")
        if pool := registry.find(fallback if unnamed and fallback else model):
            return pool
        if not self._settled or not registry.engines:
            return None
        if fallback and (pool := registry.find(fallback)):
            return pool
        served = [name for name, pool in registry.pools.items() if pool.engines]
        if not served:
            return None
        known = ", ".join(sorted(served)[:20])
        if unnamed and not fallback:
            raise Failure.invalid(f"name a model; the fleet has: {known}", "model")
        raise Failure(
            REASON_UNKNOWN_MODEL,
            f"the model {model[:200]!r} does not exist; the fleet has: {known}",
            "model",
        )

    def enter(self, job: Job) -> None:
        """Call `job.route` now or when its model has come, or else `job.fail`."""
        try:
            # A moved answer waits for its own model, whose engines may still be on their way here.
            find = self._context.registry.find if job.is_bound_to_weights else self.find
            pool = find(job.asked_model)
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
            why = f"no engine came for the model {job.asked_model[:200]!r} within {longest:g} s"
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

    def _settle(self) -> None:
        self._settled = True
        self.look_again()
