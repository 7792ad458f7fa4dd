"""The spare capacity of one target: when a background attempt may start, and how many must yield.

Slots and KV memory always limit background work. The two limits that protect latency apply only
while the target is *in use*: it has had an interactive request lately. They divide this budget:

- Inter-token latency may grow by a fifth, through slower steps and through prefill stalls.
- The p95 of TTFT may grow by 7%. Slower steps may take half of that, and stalls take the rest.

Each limit for starting an attempt is a little below the one for preempting, so that they do not
alternate. The number of background attempts begins at one and grows in stages, which measures the
step time at several batch sizes.
"""

import math

from control_plane.admission.facts import Operation
from control_plane.routing.background.kv_budget import KvBudget
from control_plane.routing.background.lease import BackgroundLease
from control_plane.routing.background.prefills import FirstTokens, Prefills
from control_plane.routing.background.slots import Slots
from control_plane.routing.background.steps import StepTimes
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease
from control_plane.routing.target import Target
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Load

_IN_USE_SECONDS = 60.0
_MAX_ITL_GROWTH, _MAX_TTFT_GROWTH = 0.2, 0.07
# The bounds on the growth of a step. Less than the lower one cannot be told from noise.
_MIN_STEP_GROWTH, _MAX_STEP_GROWTH = 0.05, 0.14
_STEP_HYSTERESIS = 0.06
# The growth and the hysteresis are also at least this many times the measured noise.
_NOISE_FACTOR = 2
# A first token waits for half of the current step, and then for its own.
_STEPS_PER_FIRST_TOKEN = 1.5
# The least duty of prefills, and the duty while only other replicas see the interactive TTFTs.
_MIN_DUTY, _BLIND_DUTY = 0.01, 0.03
# The prefill that may be outstanding: in seconds if the target is in use, and otherwise in tokens.
_PENDING_SECONDS, _PENDING_TOKENS = 0.005, 16_384
# A prefill that takes longer than this is probably split over several steps.
_ONE_STEP_SECONDS = 0.4
# An attempt without a first token after so many steps of the others waits inside the engine.
_QUEUED_STEPS = 64
_STALE_GAUGE_FACTOR = 1.25
_STAGE_FACTOR = 4
# A stage ends with a new sample of the step time, or else after this long with or without deltas.
_STAGE_SECONDS, _SILENT_STAGE_SECONDS = 1.0, 0.2
# Fractions of the KV memory at which attempts stop starting, and at which they are preempted. The
# lower one leaves capacity for interactive prompts, which would also evict idle conversations.
_KV_IN_USE, _KV_UNUSED, _KV_FULL = 0.8, 0.9, 0.97
_BUSY_SECONDS = 0.1


class Spare:
    def __init__(self, target: Target) -> None:
        self.target = target
        #: This replica's background attempts, except those that are pinned.
        self.leases: dict[BackgroundLease, None] = {}
        self.slots = Slots(target)
        self._steps, self._prefills, self._kv = StepTimes(), Prefills(), KvBudget(target)
        self._first_tokens = FirstTokens()
        #: The attempt whose deltas measure the steps.
        self._probe: BackgroundLease | None = None
        self._unstarted = 0
        self._kv_tokens = 0
        self._kv_usage = 0.0
        self._used_at = self._busy_until = self._idle_since = -math.inf
        #: The current stage's limit, and the time and the sample count at which it was reached.
        self._stage_limit = 1
        self._stage_reached: tuple[float, int] | None = None

    @property
    def attempts(self) -> int:
        """The attempts of all replicas and both classes."""
        return self.target.running() + len(self.leases) + self.target.background_elsewhere

    @property
    def _has_gauges(self) -> bool:
        return self.target.engine.load.HasField("running")

    # Decisions. They change nothing.

    def is_open(self, now: float) -> bool:
        """Whether another background attempt may start, KV memory aside."""
        target, own, slots = self.target, len(self.leases), self.slots
        if own >= self._stage_limit or now < self._busy_until:
            return False
        limit = min(slots.with_probe(now), self._largest_batch(now, 0, 0))
        # A replica with far fewer attempts than another takes a slot, which the other then frees.
        takes_over = own + 1 < target.most_background_elsewhere
        return self.attempts + 1 <= limit + takes_over and self._may_prefill(now)

    def has_kv_for(self, demand: Demand, now: float) -> bool:
        target = self.target
        if not (self.attempts or self._kv.has_idle_conversations):
            return True
        if demand.prompt.longest > (max(demand.pool.context_limits, default=0) or math.inf):
            return True  # The engine will refuse it at once.
        limit = self._kv_limit(now)
        tokens = target.uncached_tokens(demand) + demand.facts.output_tokens
        return self._kv_ratio(tokens) <= limit and (not self.attempts or self._kv_usage <= limit)

    def has_kv_once_drained(self, demand: Demand, now: float) -> bool:
        """Whether `has_kv_for` would hold without this replica's background work."""
        target, idle = self.target, self._kv.idle_tokens
        if (memory := target.memory) is None:
            return False
        if self.attempts == len(self.leases) and not idle:
            return True
        tokens = target.uncached_tokens(demand) + demand.facts.output_tokens
        tokens += target.active_tokens() + target.background_tokens_elsewhere
        return max(tokens / memory.gpu_size, (tokens + idle) / memory.size) <= self._kv_limit(now)

    def lacks_slot(self, now: float, arrival: Demand | None) -> bool:
        """Whether there are too many attempts, counting an interactive one that is arriving."""
        slots = self.slots.count if arrival else self.slots.with_probe(now)
        limit = min(slots, self._largest_batch(now, bool(arrival), _STEP_HYSTERESIS))
        if self.attempts + bool(arrival) <= limit:
            return False
        # Of several replicas, the one with the most attempts yields.
        return bool(arrival) or len(self.leases) >= self.target.most_background_elsewhere

    def lacks_kv(self, arrival: Demand | None) -> bool:
        if arrival is None and not (self.target.running() or self._kv.has_idle_conversations):
            return False
        tokens = self.target.uncached_tokens(arrival) if arrival else 0
        return self._kv_usage > _KV_FULL or self._kv_ratio(tokens) > _KV_FULL

    def delays_arrival(self, lease: BackgroundLease) -> bool:
        """Whether an interactive request would wait behind this attempt's prefill.

        A single short prefill is over before a cancellation could take effect, unless it is queued.
        """
        if lease not in self._prefills.pending:
            return False
        seconds = self._prefills.seconds_for(self._prefills.pending_tokens)
        limit = 2 * self._steps.seconds if len(self._prefills.pending) > 1 else _ONE_STEP_SECONDS
        return self.slots.may_queue(self.attempts + 1) or seconds > max(limit, _PENDING_SECONDS)

    def _is_in_use(self, now: float) -> bool:
        used_at = max(self._used_at, self.target.backlog.active_at)
        return self.target.running() > 0 or now < used_at + _IN_USE_SECONDS

    def _kv_limit(self, now: float) -> float:
        return _KV_IN_USE if self._is_in_use(now) else _KV_UNUSED

    def _largest_batch(self, now: float, arriving: int, tolerance: float) -> float:
        if not (arriving or self._is_in_use(now)):
            return math.inf
        interactive = max(self.target.running() + arriving, 1)
        if not (step := self._steps.at(interactive)):
            return math.inf
        growth = _MAX_STEP_GROWTH
        if p95 := self._first_tokens.p95:
            allowed = _MAX_TTFT_GROWTH / 2 * p95 / (_STEPS_PER_FIRST_TOKEN * step)
            growth = min(max(allowed, _MIN_STEP_GROWTH), growth)
        growth = max(growth, _NOISE_FACTOR * self._steps.noise)
        tolerance += tolerance and _NOISE_FACTOR * self._steps.noise
        return max(self._steps.largest_batch(step * (1 + growth + tolerance)), interactive)

    def _step_delay(self) -> float:
        """The seconds that background work adds to a step."""
        steps = self._steps
        return max(steps.at(self.attempts) - steps.at(max(self.target.running(), 1)), 0)

    def _may_prefill(self, now: float) -> bool:
        prefills, backlog = self._prefills, self.target.backlog
        if self.target.engine.role == ROLE_DECODE:
            return True
        if not self._is_in_use(now):
            return prefills.pending_tokens < _PENDING_TOKENS
        if backlog.tokens and now < backlog.clear_at + self._steps.seconds:
            return False  # It would share a step with an interactive prompt.
        is_short = prefills.seconds_for(prefills.pending_tokens) < _PENDING_SECONDS
        return is_short and now >= prefills.next_at

    def _duty(self, stall: float, now: float) -> float:
        if not self._is_in_use(now):
            return 1
        target, delay, duty = self.target, self._step_delay(), 1.0
        if step := self._steps.at(max(target.running(), 1)):
            duty = 1 - (1 + delay / step) / (1 + _MAX_ITL_GROWTH)
        if p95 := self._first_tokens.p95:
            allowed = max(_MAX_TTFT_GROWTH * p95 - _STEPS_PER_FIRST_TOKEN * delay, 0)
            duty = min(duty, self._first_tokens.duty(stall, allowed))
        elif target.attempts_elsewhere or not step:
            duty = min(duty, _BLIND_DUTY)
        own = len(self.leases) + 1
        return max(duty, _MIN_DUTY) * own / (own + target.background_elsewhere)

    def _kv_ratio(self, more_tokens: int) -> float:
        """The fraction of the KV memory that would be taken, or 0 if its size is unknown."""
        target = self.target
        if (memory := target.memory) is None:
            return 0
        running = self._kv_tokens + target.background_tokens_elsewhere + more_tokens
        running += target.active_tokens()
        return max(running / memory.gpu_size, (running + self._kv.protected_tokens) / memory.size)

    # Events

    def add(self, lease: BackgroundLease, now: float) -> None:
        if not self.leases and now > self._idle_since + _IN_USE_SECONDS:
            self._steps, self._stage_limit, self._stage_reached = StepTimes(), 1, None
        if lease.role != ROLE_DECODE:
            duty = self._duty(self._prefills.seconds_for(lease.prefill_tokens), now)
            self._prefills.begin(lease, now, duty, is_decoding=self._probe is not None)
        self.leases[lease] = None
        lease.began_at_step = self._steps.steps
        self._unstarted += _decodes(lease)
        self._kv_tokens += lease.kv_tokens
        if len(self.leases) >= self._stage_limit and self._stage_reached is None:
            self._stage_reached = now, self._steps.samples

    def delta(self, lease: BackgroundLease, now: float) -> None:
        """Record a token of a background answer's first choice."""
        lease.deltas += 1
        self._prefills.heard(now, self._steps.seconds)
        if self._probe is None and lease in self.leases:
            self._probe = lease
            self._steps.restart()
        if self._probe is lease:
            backlog = self.target.backlog
            is_prefilling = backlog.tokens and now < backlog.clear_at
            interactive_until = now if is_prefilling else backlog.active_at
            self._steps.delta(now, self.attempts, max(self._prefills.busy_until, interactive_until))

    def started(self, lease: BackgroundLease, now: float, is_timed: bool = True) -> None:
        """Record the end of an attempt's prefill."""
        if lease in self.leases and not lease.has_started:
            self._unstarted -= _decodes(lease)
            if is_timed:
                self._prefills.heard(now, self._steps.seconds)
            backlog = self.target.backlog
            is_alone = backlog.active_at < lease.began_at
            self._prefills.end(lease, now, is_timed, is_sample=is_alone and not lease.is_repeat)
            # Some of these attempts may have ended on the engine, so gauges are better evidence.
            if is_timed and _decodes(lease) and not (backlog.tokens or self._has_gauges):
                self.slots.note_running(self.attempts - self._unstarted)
        lease.mark_started()

    def remove(self, lease: BackgroundLease, now: float) -> None:
        del self.leases[lease]
        self._idle_since = now
        self._prefills.end(lease, now, is_timed=False, is_sample=False)
        self._unstarted -= _decodes(lease) and not lease.has_started
        self._kv_tokens = max(self._kv_tokens - lease.kv_tokens, 0)
        if lease.has_started:
            expected = lease.active_tokens - lease.demand.prompt.tokens
            unused = 0 if lease.is_silent else max(expected - lease.deltas, 0)
            self._kv.wrote(lease.kv_tokens - unused, now)
        if self._probe is lease:
            self._probe = None

    def preempted(self) -> None:
        """Distrust the KV gauge until its next report, so that one reading preempts one attempt."""
        self._kv_usage = min(self._kv_usage, _KV_FULL)

    def answered_busy(self, retry_after: float, now: float) -> None:
        self._busy_until = now + max(retry_after, _BUSY_SECONDS)

    def interactive_started(self, lease: Lease, now: float) -> None:
        """Record an interactive attempt's first token."""
        demand = lease.demand
        if self._prefills.busy_until < demand.arrived_at and not demand.resumed_tokens:
            delay = _STEPS_PER_FIRST_TOKEN * self._step_delay()
            self._first_tokens.add(max(now - demand.arrived_at - delay, 0))

    def interactive_ended(self, now: float) -> None:
        self._used_at = now
        self._kv.invalidate()

    def note_load(self, load: Load, now: float) -> None:
        self._kv_usage = load.kv_usage if 0 <= load.kv_usage <= 1 else 0
        if not load.waiting:
            self.slots.note_running(load.running)
        elif load.running and self.attempts > load.running:
            # Gauges that miss many of the attempts that are decoding are out of date.
            decoding = sum(each.deltas > 0 for each in self.leases)
            if decoding <= _STALE_GAUGE_FACTOR * load.running:
                self.slots.note_full(load.running, now)

    def advance(self, now: float) -> None:
        """Apply the passage of time."""
        self._kv.advance(now)
        self._kv_tokens = sum(each.kv_tokens for each in self.leases)
        if self.target.running():
            self._used_at = now
        if self._stage_reached is not None:
            since, samples = self._stage_reached
            seconds = _SILENT_STAGE_SECONDS if self._probe is None else _STAGE_SECONDS
            if self._steps.samples > samples or now >= since + seconds:
                self._stage_limit *= _STAGE_FACTOR
                self._stage_reached = None
        for lease in list(self._prefills.pending):
            if lease.is_silent:
                if now >= lease.began_at + self._prefills.seconds_for(lease.prefill_tokens):
                    self.started(lease, now, is_timed=False)
            elif (
                self._steps.steps > lease.began_at_step + _QUEUED_STEPS
                and _decodes(lease)
                and not self._has_gauges
            ):
                self.slots.note_full(self.attempts - self._unstarted, now)


def _decodes(lease: Lease) -> bool:
    return lease.role != ROLE_PREFILL and lease.demand.facts.operation is not Operation.EMBED
