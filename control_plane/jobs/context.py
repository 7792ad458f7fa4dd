"""The parts of the control plane that all jobs of a replica share."""

from dataclasses import dataclass
from random import Random

from control_plane.health.monitor import HealthMonitor
from control_plane.jobs.catalog import Catalog
from control_plane.jobs.charges import Charges
from control_plane.jobs.observer import Observer, Totals
from control_plane.jobs.retry_budget import RetryBudget
from control_plane.queue.scheduler import Scheduler
from control_plane.routing.state import FleetState
from control_plane.settings import ControlSettings
from data_plane.runtime.clock import Clock


@dataclass(slots=True)
class JobContext:
    #: An operator can replace the settings while jobs are running.
    settings: ControlSettings
    clock: Clock
    rng: Random
    catalog: Catalog
    routing: FleetState
    scheduler: Scheduler
    health: HealthMonitor
    retry_budget: RetryBudget
    charges: Charges
    totals: Totals
    observers: list[Observer]
