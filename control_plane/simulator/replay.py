"""Replays traffic through the real control plane under a virtual clock."""

import itertools
from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from control_plane.plane import ControlPlane
from control_plane.routing.policies.policy import Policy
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from control_plane.simulator.engine import MODEL
from control_plane.simulator.host import VirtualHost
from control_plane.simulator.report import FleetSize, Latency, Result, Samples, Summary
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import Traffic
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# Limits and timeouts are disabled, so that overload appears as latency and policies stay
# comparable.
_NEVER = 1e12
_NO_LIMITS = ControlSettings(
    max_concurrency=2**31,
    request_timeout_secs=_NEVER,
    first_token_timeout=_NEVER,
    idle_timeout=_NEVER,
    heartbeat_timeout=1e9,
    stall_timeout=_NEVER,
)
_PROGRESS_SECONDS = 5.0


class Replay:
    """One simulation run. `policy` overrides the configured one, for benchmark baselines."""

    def __init__(
        self,
        settings: SimulateSettings,
        fleet: FleetSize,
        routing: RoutingSettings,
        policy: Policy | None = None,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self.clock = VirtualClock()
        self.samples = Samples()
        self._in_flight: dict[str, TracedRequest] = {}
        self._sent = 0
        routing = replace(routing, shed_overload=False)
        if settings.capacity:
            routing = replace(routing, max_waiting_time=-1, max_queue=_NO_LIMITS.max_concurrency)
        self.planes = [
            ControlPlane(_NO_LIMITS, routing, self.clock, Random(settings.seed + replica))
            for replica in range(settings.replicas)
        ]
        for plane in self.planes:
            plane.routing.policy = policy or plane.routing.policy
        roles = [ROLE_MIXED] * fleet.mixed + [ROLE_PREFILL] * fleet.prefill
        roles += [ROLE_DECODE] * fleet.decode
        self._engines = []
        for number, (role, rate) in enumerate(zip(roles, itertools.cycle(settings.prefill_rate))):
            host = VirtualHost(settings, rate, self._in_flight, self.clock)
            for plane in self.planes:
                host.attach(plane, f"engine-{number:04}", role)
            self._engines.append(host.engine)

    def run(
        self, traffic: Traffic, progress: Callable[[int], object] = lambda ended: None
    ) -> Result:
        """Run until all requests end. `progress` is called periodically with the number ended."""
        traffic.begin(self.clock, self.ask)
        totals = [plane.totals for plane in self.planes]
        while (ended := sum(each.requests for each in totals)) < traffic.requests:
            progress(ended)
            self.clock.advance(_PROGRESS_SECONDS)
        found = sum(engine.blocks_found for engine in self._engines)
        conversations = traffic.conversation_seconds
        summary = Summary(
            policy=self.planes[0].scheduler.settings.policy,
            fleet=self._fleet,
            requests=ended,
            failed=sum(each.failures for each in totals),
            hit_rate=found / sum(engine.blocks_asked for engine in self._engines),
            first_token=Latency.of(self.samples.first_token),
            per_token=Latency.of(self.samples.per_token),
            whole=Latency.of(self.samples.whole),
            conversation=Latency.of(conversations) if conversations else None,
        )
        return Result(summary, self.samples)

    def ask(self, traced: TracedRequest, on_end: Callable[[], object]) -> None:
        self.send(Client(traced, self.clock, self.samples, on_end))

    def send(self, client: "Client") -> None:
        """Send a request to the next replica, as a round-robin load balancer would."""
        traced, id = client.request, str(self._sent)
        plane = self.planes[self._sent % len(self.planes)]
        self._sent += 1
        # Mooncake's traces have no session ids. The first block is often a shared system prompt, so
        # the second block identifies the conversation.
        session = traced.conversation or str(traced.blocks[:2][-1])
        request = Request(stream=True, request_id=id, session=session)
        completion = request.completion
        completion.model = MODEL
        completion.prompts.add(text=traced.prompt(self._settings.block_tokens))
        completion.sampling.max_tokens = traced.output_tokens
        self._in_flight[id] = traced
        client.on_end.append(lambda: self._in_flight.pop(id))
        plane.start(request, client)


class Client:
    """Receives one request's answer, and records its latencies from this object's creation."""

    def __init__(
        self,
        request: TracedRequest,
        clock: VirtualClock,
        samples: Samples,
        on_end: Callable[[], object],
    ) -> None:
        self.request = request
        self.on_end = [on_end]
        self._clock = clock
        self._samples = samples
        self._arrival = clock.now()
        self._first_token: float | None = None

    def queued(self, is_queued: bool) -> None:
        pass

    def accepted(self, origin: Origin) -> None:
        pass

    def output(self, output: Output) -> None:
        pass

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if self._first_token is None:
            self._first_token = self._clock.now()

    def end(self, end: End) -> None:
        if self._first_token is not None and not end.HasField("error"):
            now, tokens = self._clock.now(), self.request.output_tokens
            self._samples.add(self._arrival, self._first_token, now, tokens)
        for callback in self.on_end:
            callback()
