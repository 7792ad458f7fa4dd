"""Records recent history in bounded memory: fleet events, request timelines and rates."""

from collections import Counter
from collections.abc import Iterable

from control_plane.fleet.engine import Engine
from control_plane.jobs.job import Job
from control_plane.jobs.observer import Observer
from control_plane.jobs.records import AttemptRecord, JobRecord
from control_plane.jobs.wording import safe_message
from control_plane.observe.engines import EngineEvents
from control_plane.observe.events import EventLog
from control_plane.observe.latency import bucket_of
from control_plane.observe.rates import KEPT_SECONDS, RECENT_SECONDS, SLICE_SECONDS, Rates
from control_plane.observe.replicas import ReplicaEvents
from control_plane.observe.timelines import Timeline, Timelines, timeline_of, timeline_proto
from control_plane.plane import ControlPlane
from control_plane.queue.waiter import PastWait
from data_plane.contract.failure import Failure
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.error_pb2 import REASON_CANCELLED, REASON_PREEMPTED, REASON_UNKNOWN_MODEL, Reason
from tokenplane.v1.overview_pb2 import ConfigProblem
from tokenplane.v1.poison_pb2 import PoisonRequest

_NO_ERRORS = (REASON_CANCELLED, REASON_PREEMPTED)


class History(Observer):
    def __init__(self, plane: ControlPlane) -> None:
        self._plane, self._clock, self._wall = plane, plane.clock, plane.usage.wall
        self.log = EventLog(self._wall)
        self.replicas = ReplicaEvents(
            self.log, self._clock, self._wall, lambda: plane.processes.announcement.address
        )
        self.engines = EngineEvents(self.log, self._wall, self.replicas.lateness)
        self.rates = Rates(self._wall)
        self._timelines = Timelines()
        #: Answers resumed since the last sweep, by failed engine, model and cause. Each sweep logs
        #: one event per key.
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
        elif job.first_token_at is None and not (attempt.is_silent or job.facts.is_background):
            buckets = self.rates.now(job.model).first_token
            bucket = bucket_of(self._clock.now() - job.arrived_at)
            buckets[bucket] = buckets.get(bucket, 0) + 1

    def generated(self, job: JobRecord, tokens: int) -> None:
        self.rates.now(job.model).output_tokens += tokens

    def attempt_ended(self, attempt: AttemptRecord, failure: Failure | None) -> None:
        if failure and failure.reason not in _NO_ERRORS and attempt.engine.link.ending is None:
            self.engines.errors[attempt.engine] = attempt.job.past_attempts[-1].error
            self.engines.update(attempt.engine)

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        now, counts = self._clock.now(), self.rates.now(job.model)
        counts.requests += 1
        if (cause := job.request.relay_cause) and job.tries:
            counts.count_relay(cause)
        if charge := job.charge:
            counts.prompt_tokens += charge[0]
            counts.cached_tokens += charge[1]
        if failure is None:
            if not job.facts.is_background:
                bucket = bucket_of(now - job.arrived_at)
                counts.duration[bucket] = counts.duration.get(bucket, 0) + 1
            timeline = timeline_of(job, "ok", "", now)
        else:
            if failure.reason != REASON_CANCELLED:
                counts.failures += 1
                if failure.reason == REASON_UNKNOWN_MODEL and not job.model:
                    counts.count_unknown_model(job.asked_model)
                elif not job.model:
                    counts.count_refusal(failure.reason)
            timeline = timeline_of(job, failure.label, safe_message(failure, job.request), now)
        self._timelines.keep(timeline, was_retried=bool(job.retries or job.resumptions))

    def refused(self, reason: Reason.ValueType) -> None:
        counts = self.rates.now("")
        counts.requests += 1
        counts.failures += 1
        counts.count_refusal(reason)

    def timelines(self, request_id: str, replica: str) -> list[pb.RequestStory]:
        in_flight = [
            self._partial_timeline(x)
            for x in self._plane.jobs
            if x.request.request_id == request_id
        ]
        offset = self._wall() - self._clock.now()
        return [
            timeline_proto(x, replica, offset)
            for x in (*self._timelines.find(request_id), *in_flight)
        ]

    def list_timelines(self, query: pb.ListTimelinesRequest, replica: str) -> list[pb.RequestStory]:
        """`query.limit` must be set."""
        now = self._clock.now()
        if query.filter == pb.TIMELINE_FILTER_SLOWEST:
            # A request counts in the TTFT percentiles from its first token, while it still runs.
            jobs = (job for job in self._plane.jobs if job.first_token_at is not None)
            in_flight = map(self._partial_timeline, jobs)
            found = self._timelines.slowest(query, now - RECENT_SECONDS - SLICE_SECONDS, in_flight)
        else:
            found = self._timelines.notable(query, now - KEPT_SECONDS)
        return [timeline_proto(x, replica, self._wall() - now) for x in found]

    def _partial_timeline(self, job: Job) -> Timeline:
        now = self._clock.now()
        timeline = timeline_of(job, "running" if job.running else "waiting", "", now)
        legs = [
            x.summary(now, "running", "")
            for x in (job.running.legs if job.running else ())
            if x.open
        ]
        waits = (
            [PastWait(job.waits.reason, job.waits.reason_since, now)] if job.waits.reason else []
        )
        return timeline._replace(
            attempts=(*timeline.attempts, *legs), waits=(*timeline.waits, *waits)
        )

    # The fleet

    def engine_changed(self, engine: Engine) -> None:
        self.engines.update(engine)

    def engine_left(self, engine: Engine) -> None:
        # When this replica shuts down, it disconnects its engines, which are not lost.
        if not (self._plane.stopping and not self._plane.jobs):
            self.engines.left(engine)

    def poison_found(self, entry: PoisonRequest) -> None:
        cause = f"the request {entry.hash} has crashed {', '.join(entry.engines)}"
        # An engine reports its entries to a restarted replica, long after they were found.
        age = entry.age.ToNanoseconds() / 1e9
        self.log.add(pb.EVENT_KIND_POISON, cause, model=entry.model, seconds_ago=age)

    def config_changed(self, how: str, keys: Iterable[str]) -> None:
        """Log which settings changed. Their values are omitted, since some are secrets."""
        self.log.add(pb.EVENT_KIND_CONFIG_CHANGED, f"{how} changed {', '.join(sorted(keys))}")

    def _config_refused(self, problem: ConfigProblem) -> None:
        state = problem.state
        why = state.error or f"a restart is needed for {', '.join(state.needs_restart)}"
        self.log.add(pb.EVENT_KIND_CONFIG_REFUSED, f"{problem.process}: {why}")

    def swept(self) -> None:
        self.replicas.sweep()
        for engine in self._plane.registry.engines.values():
            self.engines.update(engine)
        for (name, model, cause), count in self._resumed.items():
            self.log.add(pb.EVENT_KIND_ANSWERS_RESUMED, cause, name, model, count)
        self._resumed.clear()
        self.engines.sweep()
        self.rates.expire()
