"""How many engines each model's requests would keep fully busy, for an autoscaler.

It counts only this replica's requests, so the figures of all replicas add up.
"""

from collections import Counter
from collections.abc import Iterable

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Registry
from control_plane.jobs.job import Job
from control_plane.jobs.records import State

# The concurrency assumed for an engine whose capacity is unknown.
_DEFAULT_CAPACITY = 32
# A scrape must still see the demand for a missing model after the request has failed.
_REMEMBERED_SECONDS = 60.0
_MAX_MODELS = 1000


class Scaling:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._capacities: dict[str, float] = {}
        self._missed_at: dict[str, float] = {}

    def note_missed(self, job: Job, now: float) -> None:
        """Record that a request has ended without getting the model that it wanted."""
        if job.facts.is_background:
            return
        if len(self._missed_at) > _MAX_MODELS:
            del self._missed_at[next(iter(self._missed_at))]
        self._missed_at[wanted_by(job)] = now

    def demands(self, jobs: Iterable[Job], expected: Iterable[str], now: float) -> dict[str, float]:
        running, unserved = Counter[tuple[str, Engine]](), Counter[str]()
        for job in jobs:
            if job.facts.is_background:  # It only fills what is there.
                continue
            if job.state is State.ARRIVED:  # It waits for a rate limit, and needs no engine yet.
                continue
            for leg in job.running.legs if job.running else ():
                running[job.model, leg.engine] += leg.open
            if job.state is not State.RUNNING or job.wanted_model:
                unserved[wanted_by(job)] += 1
        pools = {name: x.engines for name, x in self._registry.pools.items() if not x.is_outside}
        known, self._capacities, demands = self._capacities, {}, {}
        for name, engines in (dict.fromkeys(expected, ()) | pools).items():
            sizes = {engine: size for engine in engines if (size := _capacity_of(engine))}
            mean = sum(sizes.values()) / len(sizes) if sizes else known.get(name, _DEFAULT_CAPACITY)
            self._capacities[name] = mean
            was_missed = (
                name in self._missed_at and now - self._missed_at[name] < _REMEMBERED_SECONDS
            )
            demands[name] = max(unserved[name], was_missed) / mean + sum(
                running[name, engine] / sizes.get(engine, mean) for engine in engines
            )
        return demands


def wanted_by(job: Job) -> str:
    """The model that a job would use if all models were available."""
    if job.model:
        return job.wanted_model or job.model
    return job.route.split[0] if job.route else job.asked_model[:256]


def _capacity_of(engine: Engine) -> float:
    """How many requests like the current ones fill the engine's slots or KV memory, or 0."""
    attempts, usage = engine.leases + engine.attempts_elsewhere, engine.load.kv_usage
    by_memory = attempts / usage if 0 < usage <= 1 else 0
    return min(filter(None, (engine.capacity, engine.health.saturated_at, by_memory)), default=0)
