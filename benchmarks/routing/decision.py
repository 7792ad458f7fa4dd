"""What a routing decision costs with 10 engines and with 1,000, and what a prompt's size adds."""

import time
from collections import deque
from collections.abc import Callable
from random import Random
from statistics import median
from typing import get_args

from control_plane.admission.facts import facts_of
from control_plane.health.events import RequestHealth
from control_plane.plane import ControlPlane
from control_plane.queue.waiter import WaitState
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease, Leases
from control_plane.routing.settings import PolicyName, RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from data_plane.access.callers import ANONYMOUS
from data_plane.contract.failure import Failure
from tokenplane.v1.engine_pb2 import AttachRequest
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.request_pb2 import Request

_MODEL = "model"
_RUNNING_PER_ENGINE = 2
_ROUNDS = 3


class _Router:
    """The real scheduler, with engines that answer at once and keep a few requests running."""

    demand: Demand

    def __init__(self, engines: int, policy: PolicyName) -> None:
        self._clock = VirtualClock()
        settings = ControlSettings(heartbeat_timeout=1e6)
        self._plane = ControlPlane(settings, RoutingSettings(policy), self._clock, Random(0))
        self.health, self.waits = RequestHealth(Request()), WaitState(0)
        self._running: deque[Lease] = deque()
        self._most_running = engines * _RUNNING_PER_ENGINE
        for number in range(engines):
            first = AttachRequest()
            first.hello.protocol_version = 1
            first.hello.profile.name = f"engine-{number}"
            first.hello.profile.kv_memory_tokens = 1_024_000
            first.hello.profile.models.add(name=_MODEL)
            self._plane.attach(first)

    def route(self, requests: list[Request]) -> float:
        """Seconds of CPU for each: hashing, choosing, indexing, the first token and the release."""
        scheduler, pool = self._plane.scheduler, self._plane.registry.pools[_MODEL]
        began = time.process_time()
        for request in requests:
            facts = facts_of(request, ANONYMOUS)
            self.demand = self._plane.routing.demand_of(request, facts, pool, self._clock.now())
            scheduler.submit(self)
            self._clock.advance(0.001)
            scheduler.prefilled(self._running[-1])
            if len(self._running) > self._most_running:
                scheduler.release(self._running.popleft(), self.waits, Usage())
        return (time.process_time() - began) / len(requests)

    def launch(self, leases: Leases) -> None:
        self._running.append(leases.lease)

    def guard(self, step: Callable[[], None]) -> None:
        step()

    def wait_began(self) -> None:
        raise RuntimeError("a request waits, so this would not measure a whole decision")

    def refuse(self, failure: Failure) -> None:
        raise failure


def _chat(system: str, question: str, user: str = "") -> Request:
    request = Request()
    request.chat.user = user
    request.chat.messages.add(role="system", content=system)
    request.chat.messages.add(role="user", content=question)
    return request


def decision_cost(engines: int, policy: PolicyName = "cache_aware") -> float:
    """With a warm index. A prompt has a hot KB, 2 KB of one of 500 topics, and a new KB."""
    rng, router = Random(0), _Router(engines, policy)
    topics = [rng.randbytes(1024).hex() for _ in range(500)]
    requests = [
        _chat("s" * 1024, topic + rng.randbytes(512).hex(), topic[:16])
        for topic in rng.choices(topics, k=8000)
    ]
    router.route(requests[:4000])
    return router.route(requests[4000:])


def prompt_cost(size: int) -> float:
    """For prompts of `size` bytes that share nothing, on 8 engines."""
    rng, count = Random(0), min(max(100_000_000 // size, 8), 8000)
    requests = [_chat("", rng.randbytes(8).hex() * (size // 16)) for _ in range(count)]
    router = _Router(8, "cache_aware")
    router.route(requests[: count // 2])
    return router.route(requests[count // 2 :])


def main() -> None:
    print("| Policy | 10 engines (µs) | 1,000 engines (µs) | Ratio |\n|---|---|---|---|")
    for policy in get_args(PolicyName):
        rounds = [(decision_cost(10, policy), decision_cost(1000, policy)) for _ in range(_ROUNDS)]
        few, many = map(median, zip(*rounds, strict=True))
        print(f"| {policy} | {few * 1e6:.0f} | {many * 1e6:.0f} | {many / few:.2f} |", flush=True)
    print("\n| New prompt (bytes) | cache_aware (µs) |\n|---|---|")
    for size in 100, 1000, 50_000, 30_000_000:
        print(f"| {size:,} | {median(prompt_cost(size) for _ in range(_ROUNDS)) * 1e6:,.0f} |")


if __name__ == "__main__":
    main()
