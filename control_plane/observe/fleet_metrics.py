"""Prometheus metrics for team usage, model demand and configuration problems.

Request counts cover only this replica, so they can be summed over replicas.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from control_plane.observe.metrics import MAX_MODELS, new_counter, new_gauge
from control_plane.plane import ControlPlane

if TYPE_CHECKING:
    from control_plane.store.store import Store

_KINDS = ("prompt", "cached", "output")


class FleetMetrics(Collector):
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self.store: Store | None = None

    def collect(self) -> Iterator[Metric]:
        yield from self._team_metrics()
        demand = new_gauge(
            "model_demand_engines",
            "Engines that the model's requests would keep fully busy.",
            "model",
        )
        for model, engines in sorted(self._plane.demands().items(), key=lambda x: -x[1])[
            :MAX_MODELS
        ]:
            demand.add_metric((model,), engines)
        yield demand
        yield from self._config_metrics()

    def _team_metrics(self) -> Iterator[Metric]:
        book, counts = self._plane.usage, Counter[tuple[str, ...]]()
        for payer, row in book.since_start().items():
            counts.update({(*payer, kind): n for kind, n in zip(("", *_KINDS), row, strict=True)})
        tokens = new_counter("team_tokens", "Tokens charged to the team.", "team", "model", "kind")
        requests = new_counter("team_requests", "Requests charged to the team.", "team", "model")
        for (team, model, kind), count in counts.items():
            if kind:
                tokens.add_metric((team, model, kind), count)
            else:
                requests.add_metric((team, model), count)
        refusals = new_counter(
            "team_refusals", "Requests refused by one of the team's limits.", "team", "limit"
        )
        for labels, count in book.refusals.items():
            refusals.add_metric(labels, count)
        yield from (tokens, requests, refusals)

    def _config_metrics(self) -> Iterator[Metric]:
        problems = [problem.state for problem in self._plane.processes.problems()]
        gauges = [
            (
                "config_errors",
                "Processes whose config file or certificate was rejected.",
                sum(bool(x.error) for x in problems),
            ),
            (
                "config_restarts_needed",
                "Processes with a setting that needs a restart.",
                sum(bool(x.needs_restart) for x in problems),
            ),
        ]
        if self.store:
            gauges.append(("store_up", "1 while the store is usable.", not self.store.error))
        for name, about, value in gauges:
            gauge = new_gauge(name, about)
            gauge.add_metric((), value)
            yield gauge
