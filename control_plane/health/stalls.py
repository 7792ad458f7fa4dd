"""Detects engines that hang while their health endpoint still reports success.

Silence alone proves nothing: a long prefill, a unary answer and a slow fleet are silent too. So an
engine is sent a *probe*, a request to generate one token, once it has had unanswered attempts for
longer than its prompts and its peers' latency explain. Its silence accumulates across requests
whose clients give up.

- While the probe is overdue, the engine is *degraded*: it gets work only if no other engine can
  take it. It is degraded at once when a client gives up on its silence, so that the client's retry
  goes elsewhere. A healthy engine answers the probe a moment later.
- It is *stalled* once a peer has proved to be far quicker and the probe cannot just be waiting for
  a slot. That is still no proof, since one step of a prefill can take any time. So its requests
  are not cut, but get a second attempt elsewhere (`jobs/hedge.py`).

Any token, any progress in the engine's load reports, or any reply to the probe clears both
verdicts. Time is counted in sweeps, so a control plane that was frozen blames no engine.
"""

import logging
import math
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import median

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Registry
from control_plane.health.events import WatchedAttempt
from control_plane.health.verdicts import Verdicts
from control_plane.routing.state import FleetState
from data_plane.contract.failure import Failure
from data_plane.contract.load import has_advanced
from data_plane.contract.names import OUTSIDE
from tokenplane.v1.engine_pb2 import Check, Command
from tokenplane.v1.error_pb2 import REASON_TIMEOUT
from tokenplane.v1.profile_pb2 import Load

log = logging.getLogger("tokenplane.control")

# These four are fractions of --stall-timeout, which the methods below call `limit`.
# The silence after which a client's disconnect counts, and the silence before a probe.
_ABANDON_AFTER, _PROBE_AFTER = 0.1, 0.3
# The age of an unanswered probe at which the engine is degraded, and at which it is stalled.
_DEGRADE_AFTER, _STALL_AFTER = 0.2, 0.5
# A probe may be lost. It is repeated after this multiple of --stall-timeout, which then doubles.
_REPEAT_PROBE_AFTER = 3
# A healthy engine may be this many times slower than measured.
_SLOWDOWN = 4
_LATENCY_HALF_LIFE = 300.0
# Prompt tokens per second for an engine that has not been measured. It may be running on a CPU.
_SLOWEST_PREFILL = 25.0
_MAX_PEERS = 8


@dataclass(slots=True)
class _Liveness:
    """What is known about one engine's progress."""

    #: Whether it has produced a token or an answer since the last sweep.
    progressed: bool = False
    #: Its previous load report.
    load: Load = field(default_factory=Load)
    #: The attempts that produced nothing in this sweep.
    silent_attempts: list[WatchedAttempt] = field(default_factory=list)
    #: For how long an attempt or a probe has been unanswered.
    silence: float = 0.0
    #: The time since it last made progress, including idle time.
    since_progress: float = math.inf
    #: Its longest recent silence that ended normally.
    latency: float = 0.0
    #: False if only unary attempts are unanswered. Those may take any time.
    silence_is_latency: bool = False
    #: For how long a probe has been unanswered, and the age at which it is sent again.
    probe_age: float | None = None
    repeat_probe_at: float = 0.0
    #: Whether the engine had no other work when it got the probe.
    was_idle: bool = False


class StallDetector:
    def __init__(self, registry: Registry, routing: FleetState, verdicts: Verdicts) -> None:
        self._registry, self._routing, self._verdicts = registry, routing, verdicts
        self._engines: dict[Engine, _Liveness] = {}

    def engine_joined(self, engine: Engine) -> None:
        self._engines[engine] = _Liveness()

    def engine_left(self, engine: Engine) -> None:
        del self._engines[engine]

    def progressed(self, engine: Engine) -> None:
        if engine in self._engines:
            self._engines[engine].progressed = True

    def load_changed(self, engine: Engine) -> None:
        state = self._engines[engine]
        before, state.load = state.load, engine.load
        if has_advanced(before, engine.load):
            # The time between two reports is not a sample of the engine's latency.
            state.progressed, state.silence_is_latency = True, False

    def silent(self, attempt: WatchedAttempt) -> None:
        """Record that an attempt has produced nothing since the last sweep."""
        state = self._engines[attempt.engine]
        if not state.progressed:
            state.silent_attempts.append(attempt)

    def abandoned(self, engine: Engine, limit: float) -> None:
        """Record that a request has ended, usually by a disconnect, while it ran on the engine."""
        state = self._engines.get(engine)
        if state is None or state.silence < _ABANDON_AFTER * limit or state.progressed:
            return
        if (_is_idle(engine) or _has_slot(engine)) and not engine.halted and self._peers(engine):
            self._probe(engine, state, limit)
            self._publish(engine, degraded=True, stalled=engine.health.stalled)

    def sweep(self, period: float, limit: float) -> None:
        """Advance time by `period`. Call it after this sweep's attempts have been reported."""
        overdue, decay = [], 0.5 ** (period / _LATENCY_HALF_LIFE)
        for engine, state in list(self._engines.items()):
            attempts, state.silent_attempts = state.silent_attempts, []
            state.since_progress += period
            state.latency *= decay
            if state.progressed:
                state.progressed = False
                self._recovered(engine, state)
            elif engine.halted and not attempts:
                state.silence = 0
            elif attempts or state.probe_age is not None:
                state.silence += period
                state.silence_is_latency = not (attempts and all(x.is_silent for x in attempts))
                if state.probe_age is not None:
                    state.probe_age += period
                if state.silence >= _PROBE_AFTER * limit:
                    overdue.append((engine, state, attempts))
        for engine, state, attempts in overdue:
            self._judge(engine, state, attempts, limit)

    def _judge(
        self, engine: Engine, state: _Liveness, attempts: list[WatchedAttempt], limit: float
    ) -> None:
        peers = {each: self._engines[each] for each in self._peers(engine)}
        working = {peer: its for peer, its in peers.items() if its.silence < state.silence / 2}
        latency = max(state.latency, median([each.latency for each in peers.values()] or [0]))
        excess = state.silence - 2 * latency - self._prefill_seconds(engine, [*peers], 0)
        if state.probe_age is None:
            # A probe that had to wait for a slot would prove nothing, and could evict a cache.
            is_due = excess >= limit and _has_slot(engine)
            if working and (excess >= _PROBE_AFTER * limit if state.silence_is_latency else is_due):
                self._probe(engine, state, limit)
            return
        if state.probe_age >= state.repeat_probe_at:
            self._probe(engine, state, limit)
        is_overdue = state.probe_age >= _DEGRADE_AFTER * limit + latency
        if engine.health.stalled or not (working and is_overdue):
            return
        self._publish(engine, degraded=True, stalled=False)
        if not (state.was_idle or _has_slot(engine) or any(map(_was_streaming, attempts))):
            return
        # Allow for a full prefill: the engine may lack the cached prefix that routing counted on.
        tokens = max((x.lease.demand.prompt.tokens for x in attempts if not x.deltas), default=0)
        excess = state.silence - self._prefill_seconds(engine, [*peers], tokens)
        if excess < limit * (1 - _PROBE_AFTER):
            return
        if not any(each.since_progress < _STALL_AFTER * limit for each in working.values()):
            peer = next(iter(working))  # All peers are idle, so one has to prove that it works.
            self._probe(peer, working[peer], limit)
        elif excess >= max(limit, _SLOWDOWN * latency) and state.probe_age >= _STALL_AFTER * limit:
            log.warning("engine %r has stalled: no token for %.0f s", engine.name, state.silence)
            self._publish(engine, degraded=True, stalled=True)

    def _peers(self, engine: Engine) -> list[Engine]:
        """Some healthy engines with the same model and role."""
        if engine.profile.kind == OUTSIDE:
            return []  # Without peers it gets no probe, which an external provider would bill.
        pools = (self._registry.pools[name] for name in engine.models)
        peers = (each for pool in pools for each in pool.by_role[engine.role])
        healthy = (x for x in peers if not (x is engine or x.halted or x.health.degraded))
        return list(islice(healthy, _MAX_PEERS))

    def _prefill_seconds(self, engine: Engine, peers: list[Engine], min_tokens: int) -> float:
        """An upper bound on the time that the engine needs for its longest prompt."""
        own = [target.backlog for target in self._routing.targets_of(engine)]
        others = [target.backlog for peer in peers for target in self._routing.targets_of(peer)]
        speeds = [x.speed for x in own if x.measured] or [x.speed for x in others if x.measured]
        speed = min(speeds) / _SLOWDOWN if speeds else _SLOWEST_PREFILL
        return max(min_tokens, *(backlog.longest for backlog in own)) / speed

    def _probe(self, engine: Engine, state: _Liveness, limit: float) -> None:
        if state.probe_age is None:
            state.probe_age, state.repeat_probe_at, state.was_idle = 0, 0, _is_idle(engine)
        if state.probe_age >= state.repeat_probe_at:
            state.repeat_probe_at = max(2 * state.probe_age, _REPEAT_PROBE_AFTER * limit)
            engine.link.command(Command(check=Check()), partial(self._probe_answered, engine))

    def _probe_answered(self, engine: Engine, failure: Failure | None) -> None:
        state = self._engines.get(engine)
        if state is None or state.probe_age is None:
            return
        # An engine that answers with an error does not hang. The circuit breaker deals with it.
        if failure is None or failure.reason != REASON_TIMEOUT:
            state.silence = state.probe_age  # Only the probe's own time is a latency sample.
            self._recovered(engine, state)

    def _recovered(self, engine: Engine, state: _Liveness) -> None:
        if engine.health.stalled:
            log.info("engine %r has recovered from its stall", engine.name)
        elif state.silence_is_latency:
            state.latency = max(state.latency, state.silence)
        state.silence, state.since_progress, state.probe_age = 0, 0, None
        self._publish(engine, degraded=False, stalled=False)

    def _publish(self, engine: Engine, degraded: bool, stalled: bool) -> None:
        if (engine.health.degraded, engine.health.stalled) != (degraded, stalled):
            self._verdicts.update(engine, degraded=degraded, stalled=stalled)
            self._verdicts.dispatch()


def _is_idle(engine: Engine) -> bool:
    return not (engine.leases or engine.attempts_elsewhere)


def _has_slot(engine: Engine) -> bool:
    """Whether the engine is known to be able to start one more request at once."""
    if engine.load.waiting or engine.full:
        return False
    return engine.capacity > 0 or engine.load.HasField("waiting")


def _was_streaming(attempt: WatchedAttempt) -> bool:
    """Whether the attempt has produced tokens, and has no legitimate reason to pause."""
    return attempt.deltas > 0 and not attempt.lease.demand.facts.may_buffer_output
