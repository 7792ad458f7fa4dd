"""Plays a trace through the real control plane, under a virtual clock."""

import itertools
from collections.abc import Callable, Sequence
from random import Random

from msgspec.structs import replace

from control_plane.fleet.link import Link
from control_plane.plane import ControlPlane
from control_plane.routing.policies.policy import Policy
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from control_plane.simulator.engine import MODEL, VirtualEngine
from control_plane.simulator.report import FleetSize, Latency, Result, Samples, Summary
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# No limit turns a request away, so that overload shows as latency and policies can be compared.
_NEVER = 1e12
_NO_LIMITS = ControlSettings(
    max_concurrency=2**31,
    request_timeout_secs=_NEVER,
    first_token_timeout=_NEVER,
    idle_timeout=_NEVER,
    heartbeat_timeout=1e9,
)
_PROGRESS_SECONDS = 5.0


class Replay:
    """One run. `policy` replaces the routing settings' own, for rules that are not shipped."""

    def __init__(
        self,
        trace: Sequence[TracedRequest],
        settings: SimulateSettings,
        fleet: FleetSize,
        routing: RoutingSettings,
        policy: Policy | None = None,
    ) -> None:
        self._trace = trace
        self._settings = settings
        self._fleet = fleet
        self.clock = VirtualClock()
        self.samples = Samples()
        if settings.capacity:
            routing = replace(routing, max_waiting_time=-1, max_queue=_NO_LIMITS.max_concurrency)
        self.plane = ControlPlane(_NO_LIMITS, routing, self.clock, Random(settings.seed))
        if policy is not None:
            self.plane.scheduler.policy = policy
        roles = [ROLE_MIXED] * fleet.mixed + [ROLE_PREFILL] * fleet.prefill
        roles += [ROLE_DECODE] * fleet.decode
        self._engines = []
        for number, (role, rate) in enumerate(zip(roles, itertools.cycle(settings.prefill_rate))):
            engine = VirtualEngine(settings, rate, trace, self.clock)
            hello = engine.hello(f"engine-{number:04}", role)
            self._connect(engine, self.plane.attach(AttachRequest(hello=hello)))
            self._engines.append(engine)

    def run(self, progress: Callable[[int], object] = lambda ended: None) -> Result:
        """`progress` is told now and then how many requests have ended."""
        clock, totals = self.clock, self.plane.totals
        for place, request in enumerate(self._trace):
            clock.advance(max(request.arrival / self._settings.speed - clock.now(), 0))
            self.plane.start(self._request(place), _Client(self, request))
            progress(totals.requests)
        while self.plane.jobs:
            clock.advance(_PROGRESS_SECONDS)
            progress(totals.requests)
        found = sum(sum(engine.blocks_found.values()) for engine in self._engines)
        summary = Summary(
            policy=self.plane.scheduler.settings.policy,
            fleet=self._fleet,
            requests=totals.requests,
            failed=totals.failures,
            hit_rate=found / sum(len(request.blocks) for request in self._trace),
            first_token=Latency.of(self.samples.first_token),
            per_token=Latency.of(self.samples.per_token),
            whole=Latency.of(self.samples.whole),
        )
        return Result(summary, self.samples)

    def _connect(self, engine: VirtualEngine, link: Link) -> None:
        def deliver() -> None:
            for frame in link.outbox.frames():
                engine.receive(AttachResponse.FromString(frame))
            link.outbox.when_ready(lambda: self.clock.call_later(0, deliver))

        engine.send = link.handle
        deliver()

    def _request(self, place: int) -> Request:
        traced = self._trace[place]
        # A trace names no sessions. Past a shared opening, a conversation's turns begin alike.
        request = Request(stream=True, request_id=str(place), session=str(traced.blocks[:2][-1]))
        completion = request.completion
        completion.model = MODEL
        completion.prompts.add(text=traced.prompt(self._settings.block_tokens))
        completion.sampling.max_tokens = traced.output_tokens
        return request


class _Client:
    """The sink of one request."""

    def __init__(self, replay: Replay, request: TracedRequest) -> None:
        self._replay = replay
        self._request = request
        self._arrival = replay.clock.now()
        self._first_token: float | None = None

    def accepted(self, origin: Origin) -> None:
        pass

    def output(self, output: Output) -> None:
        pass

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if self._first_token is None:
            self._first_token = self._replay.clock.now()

    def end(self, end: End) -> None:
        if self._first_token is not None and not end.HasField("error"):
            now, tokens = self._replay.clock.now(), self._request.output_tokens
            self._replay.samples.add(self._arrival, self._first_token, now, tokens)
