"""`HealthMonitor`: takes the events of engines, requests and attempts, and applies the rules."""

from collections.abc import Callable, Sequence

from control_plane.admission.fingerprint import fingerprint_of
from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Registry
from control_plane.health.breaker import Breakers
from control_plane.health.crashes import Outages
from control_plane.health.events import ENGINE_FAULTS, Outage, RequestHealth, WatchedAttempt
from control_plane.health.poison import PoisonList
from control_plane.health.saturation import Saturation
from control_plane.health.stalls import StallDetector
from control_plane.health.trials import Trials
from control_plane.health.verdicts import Verdicts
from control_plane.routing.demand import Demand
from control_plane.routing.state import FleetState
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Clock
from tokenplane.v1.engine_pb2 import OtherAttempt
from tokenplane.v1.error_pb2 import REASON_BUSY
from tokenplane.v1.poison_pb2 import PoisonRequest


class HealthMonitor:
    def __init__(
        self,
        registry: Registry,
        routing: FleetState,
        clock: Clock,
        settings: Callable[[], ControlSettings],
        dispatch: Callable[[], None],
        on_poison: Callable[[list[PoisonRequest]], None],
    ) -> None:
        self._clock, self._settings = clock, settings
        verdicts = Verdicts(routing, dispatch)
        self.poison = PoisonList(registry, clock, settings, on_poison)
        self.trials = Trials(self.poison, verdicts, clock)
        self._breakers = Breakers(verdicts, clock, settings)
        self._outages = Outages(verdicts, clock)
        self._saturation = Saturation(verdicts, clock)
        self._stalls = StallDetector(registry, routing, verdicts)

    # Engines

    def engine_joined(self, engine: Engine, has_work: bool) -> None:
        self._stalls.engine_joined(engine)
        self.poison.engine_joined(engine)
        if has_work:
            self._saturation.joined_with_work(engine)

    def work_reported(self, engine: Engine) -> None:
        self._saturation.work_reported(engine)

    def engine_changed(self, engine: Engine) -> None:
        self._outages.engine_changed(engine)

    def load_changed(self, engine: Engine) -> None:
        self._saturation.load_changed(engine)
        self._stalls.load_changed(engine)

    def other_attempts_changed(self, engine: Engine, events: Sequence[OtherAttempt]) -> None:
        if any(each.HasField("first_token") or each.ended.completion_tokens for each in events):
            self._stalls.progressed(engine)

    def engine_left(self, engine: Engine) -> None:
        self._stalls.engine_left(engine)
        self._breakers.engine_left(engine)
        self._outages.engine_left(engine)

    # Requests

    def screen(self, request: RequestHealth, demand: Demand) -> None:
        """Check a request that has just been given a model. Raises Failure if it is poison."""
        request.needs_trial, request.undecided_faults = False, []
        if self.poison.has_entries or self.trials.suspicions:
            fingerprint = fingerprint_of(request.request, demand.public_name, demand.prompt)
            if refusal := self.poison.refusal(fingerprint):
                raise refusal
            if request.suspicion is None:
                self.trials.recognise(request, fingerprint)

    def refusal(self, request: RequestHealth, demand: Demand) -> Failure | None:
        """The error for a request that has been found to be poison since it was screened."""
        if not self.poison.has_entries:
            return None
        return self.poison.refusal(
            fingerprint_of(request.request, demand.public_name, demand.prompt)
        )

    def request_ended(self, request: RequestHealth, running_on: Sequence[Engine]) -> None:
        """`running_on` are the engines that the request was still using, if it was cut short."""
        for engine in running_on:
            self._stalls.abandoned(engine, self._settings().stall_timeout)
        self.trials.request_ended(request)

    # Attempts

    def attempt_started(self, attempt: WatchedAttempt) -> float:
        """Returns `Start.trial_seconds`, which is 0 unless the attempt is a poison trial."""
        if attempt.engine.health.tripped:
            self._breakers.probe_started(attempt)
        return 0 if attempt.health.suspicion is None else self.trials.started(attempt)

    def first_token(self, attempt: WatchedAttempt) -> None:
        if attempt.engine.health.tripped or attempt.health.undecided_faults:
            self._breakers.succeeded(attempt, is_complete=False)

    def attempt_progressed(self, attempt: WatchedAttempt) -> None:
        self._stalls.progressed(attempt.engine)

    def attempt_silent(self, attempt: WatchedAttempt) -> None:
        """Record that an attempt has produced nothing since the last sweep."""
        self._stalls.silent(attempt)

    def attempt_ended(self, attempt: WatchedAttempt, failure: Failure | None) -> Outage | None:
        """Returns the engine's outage, if any. Call it while the link still lists the attempt."""
        outage = None
        if failure is None:
            self._stalls.progressed(attempt.engine)
            self._breakers.succeeded(attempt, is_complete=True)
        elif failure.reason == REASON_BUSY:
            if not attempt.lease.demand.facts.is_background:  # It would hold others back too.
                self._saturation.answered_busy(attempt.engine, failure.retry_after)
        elif failure.reason in ENGINE_FAULTS:
            self._breakers.failed(attempt, failure)
            outage = self._outages.classify(attempt)
        if outage is Outage.CRASH and not self._settings().poison_time:
            outage = None  # Then only --max-retries stops a request that crashes engines.
        if outage is Outage.CRASH:
            self.trials.crashed(attempt)
        elif attempt.health.suspicion is not None:
            self.trials.ended(attempt, succeeded=failure is None)
        return outage

    def sweep(self, period: float) -> None:
        """Call it after the sweep has reported each attempt as progressed or silent."""
        self._stalls.sweep(period, self._settings().stall_timeout)
        self.trials.expire(self._clock.now())
