"""What all jobs of a replica share."""

from dataclasses import dataclass
from random import Random

from control_plane.fleet.registry import Registry
from control_plane.jobs.charges import Charges
from control_plane.jobs.observer import Observer, Totals
from control_plane.jobs.poison import Poison
from control_plane.jobs.retry_budget import RetryBudget
from control_plane.jobs.stalls import StallWatch
from control_plane.jobs.trials import Trials
from control_plane.routing.scheduler import Scheduler
from control_plane.settings import ControlSettings
from data_plane.runtime.clock import Clock


@dataclass(slots=True)
class JobContext:
    #: An operator can replace these while jobs run.
    settings: ControlSettings
    clock: Clock
    rng: Random
    registry: Registry
    scheduler: Scheduler
    retry_budget: RetryBudget
    poison: Poison
    trials: Trials
    stalls: StallWatch
    charges: Charges
    totals: Totals
    observers: list[Observer]
