"""Prometheus metrics for requests, models and engines.

The request path only increments plain numbers; labels and prometheus-client objects are built at
scrape time. Engine gauges are read from the registry at scrape time too, so an engine that has left
has no stale series.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from statistics import fmean
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from control_plane.fleet.engine import Engine
from control_plane.jobs.observer import Observer
from control_plane.jobs.records import AttemptRecord, JobRecord
from control_plane.observe.background import background_status
from control_plane.plane import ControlPlane
from control_plane.routing.kv_shortage import Shortage
from data_plane.contract.failure import Failure
from data_plane.contract.names import OTHER_MODELS, UNKNOWN_MODEL
from data_plane.contract.requests import choice_count
from data_plane.runtime.budget import Budget
from data_plane.runtime.log_stream import LogStream
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.profile_pb2 import Role

# Bounds label cardinality: engines choose model names, and adapters can come and go without limit.
MAX_MODELS = 256

_LATENCY_BUCKETS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    20,
    40,
    80,
    160,
    640,
)
_ITL_BUCKETS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.015,
    0.02,
    0.03,
    0.04,
    0.05,
    0.075,
    0.1,
    0.2,
    0.5,
    1,
    2.5,
)

# Each key is an attribute of _ModelCounts and the middle of a metric's name.
_MODEL_COUNTERS = {
    "prompt_tokens": "Prompt tokens, as engines report them.",
    "cached_tokens": "Prompt tokens that engines report as cache hits. vLLM needs "
    "--enable-prompt-tokens-details for that, and SGLang --enable-cache-report.",
    "output_tokens": "Tokens generated for requests that have ended.",
    "retries": "Attempts that followed a failed attempt.",
    "resumptions": "Interrupted answers that were resumed.",
    "kv_waits": "Requests that have waited for KV memory.",
    "kv_wait_seconds": "Total time that requests waited for KV memory.",
}
_MODEL_HISTOGRAMS = {
    "queue_time": "Time from a request's arrival until an engine was chosen.",
    "time_to_first_token": "Time from a request's arrival until its first token (TTFT). Unary "
    "requests to a sidecar have none.",
    "time_between_tokens": "Mean inter-token latency (ITL) of each streamed answer.",
    "request_duration": "Time from arrival until the end, for successful requests.",
}
_ENGINE_GAUGES: dict[str, tuple[str, Callable[[Engine], float | None]]] = {
    "leases": ("This replica's attempts on the engine.", lambda engine: engine.leases),
    "active_tokens": (
        "Prompt and expected output tokens of this replica's attempts.",
        lambda engine: engine.active_tokens,
    ),
    "capacity": ("The engine's concurrency limit.", lambda engine: engine.capacity or None),
    "running": (
        "Running requests, as the engine reports them.",
        lambda engine: _load(engine, "running"),
    ),
    "waiting": (
        "Requests queued inside the engine, as it reports them.",
        lambda engine: _load(engine, "waiting"),
    ),
    "kv_usage_ratio": (
        "Fraction of the engine's KV memory in use.",
        lambda each: _load(each, "kv_usage"),
    ),
}


class _Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip((*map(str, self.bounds), "+Inf"), accumulate(self.counts), strict=True))


class _ModelCounts:
    def __init__(self) -> None:
        self.outcomes: defaultdict[str, int] = defaultdict(int, ok=0)
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.retries = self.resumptions = self.kv_waits = 0
        self.kv_wait_seconds = 0.0
        self.queue_time = _Histogram(_LATENCY_BUCKETS)
        self.time_to_first_token = _Histogram(_LATENCY_BUCKETS)
        self.time_between_tokens = _Histogram(_ITL_BUCKETS)
        self.request_duration = _Histogram(_LATENCY_BUCKETS)


class Metrics(Observer, Collector):
    def __init__(self, plane: ControlPlane, log_stream: LogStream, budget: Budget) -> None:
        self._plane, self._log_stream, self._budget = plane, log_stream, budget
        self._models = {UNKNOWN_MODEL: _ModelCounts()}
        self._attempts: WeakKeyDictionary[Engine, dict[str, int]] = WeakKeyDictionary()
        self._kv_bytes = self._kv_failures = 0
        #: By the name of the wait list.
        self._waits = dict.fromkeys(plane.scheduler.lists, 0)
        self._wait_seconds = dict.fromkeys(plane.scheduler.lists, 0.0)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        for prefix in ("tokenplane", ""):  # Stock dashboards look for the bare names.
            ProcessCollector(prefix, registry=self._registry)

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def text(self) -> str:
        return generate_latest(self._registry).decode()

    # Counting

    def attempt_ended(self, attempt: AttemptRecord, failure: Failure | None) -> None:
        outcomes = self._attempts.setdefault(attempt.engine, {})
        outcome = failure.label if failure else "ok"
        outcomes[outcome] = outcomes.get(outcome, 0) + 1
        if (ending := attempt.ending) is not None:
            self._kv_bytes += ending.kv_bytes
            self._kv_failures += ending.kv_failed

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        counts = self._models.get(job.model) or self._counts_of(job.model)
        counts.outcomes[failure.label if failure else "ok"] += 1
        counts.retries += job.retries
        counts.resumptions += job.resumptions
        if job.waits.seconds:
            self._count_waits(job.waits.seconds, counts)
        tokens = job.past_deltas
        if (usage := job.usage) is not None:
            counts.prompt_tokens += usage.prompt_tokens
            counts.cached_tokens += usage.cached_tokens
            tokens = usage.completion_tokens
        counts.output_tokens += tokens

        if job.facts.is_background:  # It has asked to wait, so its latency means nothing.
            return
        arrived_at, first_token_at = job.arrived_at, job.first_token_at
        if job.launched_at is not None:
            counts.queue_time.add(job.launched_at - arrived_at)
        if first_token_at is not None:
            counts.time_to_first_token.add(first_token_at - arrived_at)
        if failure is None:
            now = self._plane.clock.now()
            counts.request_duration.add(now - arrived_at)
            if job.streamed and first_token_at is not None:
                gaps = tokens / choice_count(job.request) - 1
                if gaps > 0:
                    counts.time_between_tokens.add((now - first_token_at) / gaps)

    def _count_waits(self, seconds: dict[str, float], counts: _ModelCounts) -> None:
        for reason, waited in seconds.items():
            self._waits[reason] += 1
            self._wait_seconds[reason] += waited
        if "kv_memory" in seconds:
            counts.kv_waits += 1
            counts.kv_wait_seconds += seconds["kv_memory"]

    def refused(self, reason: Reason.ValueType) -> None:
        self._models[UNKNOWN_MODEL].outcomes[refusal_label(reason)] += 1

    def _counts_of(self, model: str) -> _ModelCounts:
        if not model:
            return self._models[UNKNOWN_MODEL]
        if model not in self._models and len(self._models) > MAX_MODELS:
            model = OTHER_MODELS
        if model not in self._models:
            self._models[model] = _ModelCounts()
        return self._models[model]

    # Scraping

    def collect(self) -> Iterator[Metric]:
        # Export zeros for known models, so that PromQL's rate() counts their first requests.
        for model in self._plane.registry.pools:
            self._counts_of(model)
        yield from self._model_metrics()
        yield from self._wait_metrics()
        yield from self._kv_metrics()
        yield from self._replica_metrics()
        yield from self._engine_metrics()

    def _model_metrics(self) -> Iterator[Metric]:
        requests = new_counter("requests", "Requests that have ended.", "model", "outcome")
        for model, counts in self._models.items():
            for outcome, count in counts.outcomes.items():
                requests.add_metric((model, outcome), count)
        yield requests
        routed = {name: each for name, each in self._models.items() if name != UNKNOWN_MODEL}
        for name, about in _MODEL_COUNTERS.items():
            counter = new_counter(name, about, "model")
            for model, counts in routed.items():
                counter.add_metric((model,), getattr(counts, name))
            yield counter
        for name, about in _MODEL_HISTOGRAMS.items():
            family = HistogramMetricFamily(f"tokenplane_{name}_seconds", about, labels=("model",))
            for model, counts in routed.items():
                histogram = getattr(counts, name)
                family.add_metric((model,), histogram.buckets(), histogram.total)
            yield family

    def _wait_metrics(self) -> Iterator[Metric]:
        waiting = new_gauge(
            "waiting",
            "Requests that are waiting, by reason: for example for their model, a free engine, "
            "kv_memory or a retry's backoff.",
            "reason",
        )
        waits = new_counter("waits", "Ended requests that had to wait, by reason.", "reason")
        seconds = new_counter(
            "wait_seconds", "Total time that ended requests waited, by reason.", "reason"
        )
        for reason, wait_list in self._plane.scheduler.lists.items():
            waiting.add_metric((reason,), len(wait_list.waiters))
            waits.add_metric((reason,), self._waits[reason])
            seconds.add_metric((reason,), self._wait_seconds[reason])
        yield from (waiting, waits, seconds)

    def _kv_metrics(self) -> Iterator[Metric]:
        scheduler, routing = self._plane.scheduler, self._plane.routing
        shortages = {pool.name: each for pool, each in scheduler.kv_shortages().items()}
        waiting = new_gauge("kv_waiting", "Requests that wait for KV memory.", "model")
        needed = new_gauge(
            "kv_engines_needed",
            "Additional engines needed so that none waits for KV memory.",
            "model",
        )
        for model in self._models.keys() & self._plane.registry.pools.keys():
            shortage = shortages.get(model, Shortage(0, 0))
            waiting.add_metric((model,), shortage.requests)
            needed.add_metric((model,), shortage.engines)
        size = new_gauge(
            "engine_kv_memory_tokens", "The engine's KV memory size in tokens.", "engine"
        )
        live = new_gauge(
            "engine_kv_live_ratio", "Fraction of KV memory used by active conversations.", "engine"
        )
        for engine in self._plane.registry.engines.values():
            if memories := [each.memory for each in routing.targets_of(engine) if each.memory]:
                size.add_metric((engine.name,), sum(each.engine_tokens for each in memories))
                live.add_metric((engine.name,), fmean(m.live_tokens / m.size for m in memories))
        yield from (waiting, needed, size, live)

    def _replica_metrics(self) -> Iterator[Metric]:
        plane = self._plane
        waiting, stranded = len(plane.waiting()), plane.totals.stranded
        background = background_status(plane)
        dropped, poison = self._log_stream.dropped_lines, len(plane.poison.listed())
        for kind, name, about, value in (
            (
                new_gauge,
                "poison_requests",
                "Requests that are refused for crashing engines.",
                poison,
            ),
            (
                new_gauge,
                "buffered_bytes",
                "The part of --max-buffered-bytes that is in use.",
                self._budget.used,
            ),
            (
                new_counter,
                "log_lines_dropped",
                "Log lines dropped because the output was blocked.",
                dropped,
            ),
            (
                new_gauge,
                "requests_waiting",
                "Requests that wait for an engine, except background work.",
                waiting - background.waiting,
            ),
            (
                new_gauge,
                "background_running",
                "Batch lines and flex requests that are running.",
                background.running,
            ),
            (
                new_gauge,
                "background_waiting",
                "Batch lines and flex requests that are waiting or suspended.",
                background.waiting,
            ),
            (
                new_gauge,
                "background_share_ratio",
                "Fraction of the fleet's slots that background work occupies.",
                background.share,
            ),
            (
                new_counter,
                "preemptions",
                "Background attempts that have yielded to other requests.",
                background.preemptions,
            ),
            (
                new_gauge,
                "requests_running",
                "Requests running on engines.",
                len(plane.jobs) - waiting,
            ),
            (new_gauge, "engines", "Attached engines.", len(plane.registry.engines)),
            (
                new_counter,
                "kv_transfer_bytes",
                "KV bytes received by decode engines. vLLM and SGLang do not report them.",
                self._kv_bytes,
            ),
            (
                new_counter,
                "kv_transfer_failures",
                "Transfers of KV that failed, so that the decode engine computed the prompt.",
                self._kv_failures,
            ),
            (
                new_counter,
                "kv_stranded",
                "KV held for a transfer that engines could not free.",
                stranded,
            ),
        ):
            family = kind(name, about)
            family.add_metric((), value)
            yield family

    def _engine_metrics(self) -> Iterator[Metric]:
        engines = self._plane.registry.engines.values()
        states = new_gauge(
            "engine_state",
            "1 for the engine's state: ready, drained, paused, weights out, stopping, unhealthy, "
            "stalled, or tripped (its circuit breaker is open).",
            "engine",
            "role",
            "state",
        )
        attempts = new_counter("engine_attempts", "Attempts that have ended.", "engine", "outcome")
        for engine in engines:
            role = Role.Name(engine.role).removeprefix("ROLE_").lower()
            states.add_metric((engine.name, role, engine.state), 1)
            for outcome, count in ({"ok": 0} | self._attempts.get(engine, {})).items():
                attempts.add_metric((engine.name, outcome), count)
        yield from (states, attempts)
        for name, (about, read) in _ENGINE_GAUGES.items():
            gauge = new_gauge(f"engine_{name}", about, "engine")
            for engine in engines:
                if (value := read(engine)) is not None:
                    gauge.add_metric((engine.name,), value)
            yield gauge


def refusal_label(reason: Reason.ValueType) -> str:
    """The `outcome` label of a refusal. Unknown enum values share one label."""
    return Failure(reason, "").label if reason in Reason.values() else "unspecified"


def _load(engine: Engine, field: str) -> float | None:
    return next((value for each, value in engine.load.ListFields() if each.name == field), None)


def new_counter(name: str, about: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"tokenplane_{name}", about, labels=labels)


def new_gauge(name: str, about: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"tokenplane_{name}", about, labels=labels)
