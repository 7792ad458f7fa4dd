"""Observes a control plane, and writes down its events, its requests' stories and its rates."""

from collections import Counter
from collections.abc import Iterable

from control_plane.fleet.engine import Engine
from control_plane.jobs.job import Job
from control_plane.jobs.observer import Observer
from control_plane.jobs.records import AttemptRecord, JobRecord
from control_plane.jobs.wording import safe_message
from control_plane.observe.engines import EngineWatch
from control_plane.observe.events import EventLog
from control_plane.observe.latency import bucket_of
from control_plane.observe.rates import Rates
from control_plane.observe.stories import Stories, Story, story_of, told
from control_plane.plane import ControlPlane
from control_plane.queue.waiter import PastWait
from data_plane.contract.failure import Failure
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.error_pb2 import REASON_CANCELLED, Reason
from tokenplane.v1.overview_pb2 import ConfigProblem
from tokenplane.v1.poison_pb2 import PoisonRequest


class History(Observer):
    def __init__(self, plane: ControlPlane) -> None:
        self._plane, self._clock, self._wall = plane, plane.clock, plane.usage.wall
        self.log = EventLog(self._wall)
        self.engines = EngineWatch(self.log, self._wall)
        self.rates = Rates(self._wall)
        self._stories = Stories()
        #: Since the last sweep, by the engine that broke, the model and the cause.
        self._resumed = Counter[tuple[str, str, str]]()
        plane.observers.append(self)
        plane.processes.on_problem = self._config_refused

    # Requests

    def first_token(self, attempt: AttemptRecord) -> None:
        job = attempt.job
        if job.resumptions:
            broken = next((x for x in reversed(job.past_attempts) if x.deltas), None)
            cause = (broken.error or broken.outcome) if broken else "their replica went away"
            self._resumed[broken.engine if broken else "", job.model, cause] += 1
            self.rates.now(job.model).resumptions += 1
        elif job.first_token_at is None and not attempt.is_silent:
            buckets = self.rates.now(job.model).first_token
            bucket = bucket_of(self._clock.now() - job.arrived_at)
            buckets[bucket] = buckets.get(bucket, 0) + 1

    def generated(self, job: JobRecord, tokens: int) -> None:
        self.rates.now(job.model).output_tokens += tokens

    def attempt_ended(self, attempt: AttemptRecord, failure: Failure | None) -> None:
        if failure and failure.reason != REASON_CANCELLED and attempt.engine.link.ending is None:
            self.engines.errors[attempt.engine] = attempt.job.past_attempts[-1].error
            self.engines.look_at(attempt.engine)

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        now, counts = self._clock.now(), self.rates.now(job.model)
        counts.requests += 1
        if (cause := job.request.relay_cause) and job.tries:
            counts.count_relay(cause)
        if charge := job.charge:
            counts.prompt_tokens += charge[0]
            counts.cached_tokens += charge[1]
        if failure is None:
            bucket = bucket_of(now - job.arrived_at)
            counts.duration[bucket] = counts.duration.get(bucket, 0) + 1
            story = story_of(job, "ok", "", now)
        else:
            counts.failures += failure.reason != REASON_CANCELLED
            story = story_of(job, failure.label, safe_message(failure, job.request), now)
        self._stories.keep(story, was_retried=bool(job.retries or job.resumptions))

    def refused(self, reason: Reason.ValueType) -> None:
        counts = self.rates.now("")
        counts.requests += 1
        counts.failures += 1

    def stories(self, request_id: str, replica: str) -> list[pb.RequestStory]:
        open_ones = [
            self._so_far(x) for x in self._plane.jobs if x.request.request_id == request_id
        ]
        offset = self._wall() - self._clock.now()
        return [told(x, replica, offset) for x in (*self._stories.find(request_id), *open_ones)]

    def _so_far(self, job: Job) -> Story:
        now = self._clock.now()
        story = story_of(job, "running" if job.running else "waiting", "", now)
        legs = [
            x.summary(now, "running", "")
            for x in (job.running.legs if job.running else ())
            if x.open
        ]
        waits = (
            [PastWait(job.waits.reason, job.waits.reason_since, now)] if job.waits.reason else []
        )
        return story._replace(attempts=(*story.attempts, *legs), waits=(*story.waits, *waits))

    # The fleet

    def engine_changed(self, engine: Engine) -> None:
        self.engines.look_at(engine)

    def engine_left(self, engine: Engine) -> None:
        if not (self._plane.stopping and not self._plane.jobs):  # This replica is what leaves.
            self.engines.left(engine)

    def poison_found(self, entry: PoisonRequest) -> None:
        cause = f"the request {entry.hash} has crashed {', '.join(entry.engines)}"
        self.log.add(pb.EVENT_KIND_POISON, cause, model=entry.model)

    def config_changed(self, how: str, keys: Iterable[str]) -> None:
        """Values are left out, since some are secrets."""
        self.log.add(pb.EVENT_KIND_CONFIG_CHANGED, f"{how} changed {', '.join(sorted(keys))}")

    def _config_refused(self, problem: ConfigProblem) -> None:
        state = problem.state
        why = state.error or f"a restart is needed for {', '.join(state.needs_restart)}"
        self.log.add(pb.EVENT_KIND_CONFIG_REFUSED, f"{problem.process}: {why}")

    def swept(self) -> None:
        for engine in self._plane.registry.engines.values():
            self.engines.look_at(engine)
        for (name, model, cause), count in self._resumed.items():
            self.log.add(pb.EVENT_KIND_ANSWERS_RESUMED, cause, name, model, count)
        self._resumed.clear()
        self.engines.forget_old()
        self.rates.forget_old()
