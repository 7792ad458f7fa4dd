"""The metrics of teams, of the demand for models, and of what may be wrong with the set-up.

Each counts only this replica's requests, so a sum over replicas is right.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from control_plane.observe.metrics import MOST_MODELS, new_counter, new_gauge
from control_plane.plane import ControlPlane

if TYPE_CHECKING:
    from control_plane.store.shared.store import SharedStore

_KINDS = ("prompt", "cached", "output")


class FleetMetrics(Collector):
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self.store: SharedStore | None = None

    def collect(self) -> Iterator[Metric]:
        yield from self._of_teams()
        demand = new_gauge(
            "model_demand_engines", "The engines that its requests would fill.", "model"
        )
        for model, engines in sorted(self._plane.demands().items(), key=lambda x: -x[1])[
            :MOST_MODELS
        ]:
            demand.add_metric((model,), engines)
        yield demand
        yield from self._of_set_up()

    def _of_teams(self) -> Iterator[Metric]:
        book, counts = self._plane.usage, Counter[tuple[str, ...]]()
        for payer, row in book.since_start():
            counts.update({(*payer, kind): n for kind, n in zip(("", *_KINDS), row, strict=True)})
        tokens = new_counter(
            "team_tokens", "Tokens that a team was charged.", "team", "model", "kind"
        )
        requests = new_counter(
            "team_requests", "Requests that it was charged for.", "team", "model"
        )
        for (team, model, kind), count in counts.items():
            if kind:
                tokens.add_metric((team, model, kind), count)
            else:
                requests.add_metric((team, model), count)
        refusals = new_counter(
            "team_refusals", "Requests that its limits refused.", "team", "limit"
        )
        for labels, count in book.refusals.items():
            refusals.add_metric(labels, count)
        yield from (tokens, requests, refusals)

    def _of_set_up(self) -> Iterator[Metric]:
        problems = [problem.state for problem in self._plane.processes.problems()]
        gauges = [
            (
                "config_errors",
                "Processes that refused their files.",
                sum(bool(x.error) for x in problems),
            ),
            (
                "config_restarts_needed",
                "Processes with a setting that needs a restart.",
                sum(bool(x.needs_restart) for x in problems),
            ),
        ]
        if self.store:
            gauges.append(("store_up", "1 while the store works.", not self.store.error))
        for name, about, value in gauges:
            gauge = new_gauge(name, about)
            gauge.add_metric((), value)
            yield gauge
