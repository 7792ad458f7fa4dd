"""How many engines each model's requests would keep fully at work, for an autoscaler.

It counts only this replica's requests, so the figures of all replicas add up.
"""

from collections import Counter
from collections.abc import Iterable

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Registry
from control_plane.jobs.job import Job
from control_plane.jobs.records import State

# What an engine is taken to run at once while nothing is known of that.
_USUAL_CAPACITY = 32
# A scrape must see that a model was wanted, though the request has soon ended.
_REMEMBERED_SECONDS = 60.0
_MOST_MODELS = 1000


class Scaling:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._capacities: dict[str, float] = {}
        self._missed_at: dict[str, float] = {}

    def note_missed(self, job: Job, now: float) -> None:
        """A request has ended without the model that it wanted."""
        if len(self._missed_at) > _MOST_MODELS:
            del self._missed_at[next(iter(self._missed_at))]
        self._missed_at[wanted_by(job)] = now

    def demands(self, jobs: Iterable[Job], expected: Iterable[str], now: float) -> dict[str, float]:
        running, unserved = Counter[tuple[str, Engine]](), Counter[str]()
        for job in jobs:
            for leg in job.running.legs if job.running else ():
                running[job.model, leg.engine] += leg.open
            if job.state is not State.RUNNING or job.wanted_model:
                unserved[wanted_by(job)] += 1
        pools = {name: x.engines for name, x in self._registry.pools.items() if not x.is_outside}
        known, self._capacities, demands = self._capacities, {}, {}
        for name, engines in (dict.fromkeys(expected, ()) | pools).items():
            sizes = {engine: size for engine in engines if (size := _capacity_of(engine))}
            usual = sum(sizes.values()) / len(sizes) if sizes else known.get(name, _USUAL_CAPACITY)
            self._capacities[name] = usual
            was_missed = (
                name in self._missed_at and now - self._missed_at[name] < _REMEMBERED_SECONDS
            )
            demands[name] = max(unserved[name], was_missed) / usual + sum(
                running[name, engine] / sizes.get(engine, usual) for engine in engines
            )
        return demands


def wanted_by(job: Job) -> str:
    if job.model:
        return job.wanted_model or job.model
    return job.route.split[0] if job.route else job.asked_model[:256]


def _capacity_of(engine: Engine) -> float:
    """How many requests like its present ones fill its slots or its KV memory. 0 if not known."""
    attempts, usage = engine.leases + engine.attempts_elsewhere, engine.load.kv_usage
    by_memory = attempts / usage if 0 < usage <= 1 else 0
    return min(filter(None, (engine.capacity, engine.health.saturated_at, by_memory)), default=0)
