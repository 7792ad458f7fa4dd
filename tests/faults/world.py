"""One run: a storm of faults, then calm, then the checks. A seed decides everything."""

from random import Random

from control_plane.jobs.observer import Observer
from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from data_plane.contract.failure import Failure
from tests.faults.client import Client
from tests.faults.engine import FaultyEngine
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import Command
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL
from tokenplane.v1.step_pb2 import End, Event, Step

STORM_SECONDS = 5
FLEETS = (
    (ROLE_MIXED,) * 3,
    (ROLE_PREFILL, ROLE_PREFILL, ROLE_DECODE, ROLE_DECODE),
    (ROLE_MIXED, ROLE_PREFILL, ROLE_DECODE, ROLE_DECODE),
)
SETTINGS = ControlSettings(
    first_token_timeout=3, idle_timeout=2, pause_timeout=3, heartbeat_timeout=2, breaker_failures=3
)


class World(Observer):
    def __init__(self, seed):
        self.rng = rng = Random(seed)
        self.clock = VirtualClock()
        policy = rng.choice(("cache_aware", "least_tokens", "round_robin"))
        routing = RoutingSettings(policy=policy, max_waiting_time=6)
        self.plane = ControlPlane(SETTINGS, routing, self.clock, Random(seed), [self])
        self.stormy = True
        self.together = rng.random() < 0.4
        #: Each life of an engine has one of these.
        self.reaches = rng.choice(((0, 1, 2, 3, 4), (0, 1, 2, 3), (2, 3), (3,), (4,), (0,)))
        self.roles = {f"e{number}": role for number, role in enumerate(rng.choice(FLEETS))}
        self.lives, self.clients, self.history = [], [], []
        self.engines = {}
        #: The links whose drain the control plane has heard confirmed.
        self.draining = set()
        self.sent_to_draining = []
        self.commanded, self.handles = set(), set()
        self.resumed = self.handed_off = 0
        for name in self.roles:
            self.revive(name)

    def run(self):
        for _ in range(40):
            self.clock.call_later(self.rng.uniform(0, STORM_SECONDS), self.request)
        for _ in range(self.rng.randint(5, 30)):
            self.clock.call_later(self.rng.uniform(0, STORM_SECONDS), self.fault)
        self.clock.advance(STORM_SECONDS + 1.5)
        self.calm_down()
        self.settle()
        for _ in range(6):
            self.request()
        self.settle()
        self.clock.advance(6 if self.together else 1)
        self.check()
        return self

    def request(self):
        self.clients.append(Client(self, len(self.clients)))

    def revive(self, name):
        version = "v2" if self.stormy and self.lives and self.rng.random() < 0.1 else "v1"
        self.engines[name] = FaultyEngine(self, name, self.roles[name], version, self.together)
        self.lives.append(self.engines[name])

    # Faults

    def fault(self):
        rng = self.rng
        engine = self.engines[rng.choice(list(self.roles))]
        id = rng.choice(list(engine.running)) if engine.running and engine.alive else None
        client = rng.choice(self.clients[-8:]) if self.clients else None
        match rng.choice(
            [
                "kill",
                "kill",
                "freeze",
                "stall",
                "fail",
                "fail",
                "late",
                "drain",
                "leave",
                "leave",
                "slow",
            ]
        ):
            case "kill":
                # It may be back under its name before the control plane knows that it was gone.
                engine.die()
                lost = Failure(error.REASON_ENGINE_LOST, "killed")
                self.clock.call_later(rng.uniform(0, 0.5), lambda: engine.link.close(lost))
                self.clock.call_later(rng.uniform(0, 1), lambda: self.revive(engine.name))
            case "freeze":
                engine.frozen = True
            case "stall" if id:
                engine.running[id].stalled = True
            case "fail" if id:
                reason = rng.choice((error.REASON_ENGINE_FAILED, error.REASON_INVALID_REQUEST))
                engine.end(id, Failure(reason, "planted").end())
            case "late" if engine.ended:
                old = rng.choice(engine.ended)
                events = [Event(id=old, position=1, end=End())]
                engine.send(step=Step(ids=[old], texts=["late"], token_ids=[0], events=events))
            case "drain":
                self.drain(engine.link)
            case "leave" if client:
                client.leave()
            case "slow" if client:
                client.call.pause()
                if rng.random() < 0.8:
                    self.clock.call_later(rng.uniform(0, 1), client.call.unpause)

    def drain(self, link):
        def drained(failure):
            self.draining.add(link)
            self.clock.call_later(self.rng.uniform(0, 1), resume)

        def resume():
            self.draining.discard(link)
            link.command(Command(resume={}), lambda _: self.commanded.discard(link))

        if link not in self.commanded:
            self.commanded.add(link)
            link.command(Command(drain={}), drained)

    def calm_down(self):
        """The control plane must notice by itself which engines froze."""
        self.stormy = False
        self.clock.advance(SETTINGS.heartbeat_timeout + 1)
        for name, engine in self.engines.items():
            assert engine.link.ending or not engine.frozen, f"progress: frozen {name} is attached"
            if engine.link.ending or engine.version != "v1":
                self.revive(name)

    def settle(self):
        for _ in range(60):
            if all(client.outcome for client in self.clients):
                return
            self.clock.advance(0.5)
        stuck = [client.name for client in self.clients if not client.outcome]
        raise AssertionError(f"progress: {stuck} never ended")

    # Checks

    def attempt_started(self, attempt):
        if attempt.engine.link in self.draining:
            self.sent_to_draining.append(attempt.engine.name)

    def saw_start(self, start):
        self.resumed += start.request.chat.HasField("resume")
        if start.leg.role == ROLE_DECODE:
            self.handed_off += 1
            assert start.leg.handle not in self.handles, "hand-off: a handle was used twice"
            self.handles.add(start.leg.handle)

    def check(self):
        assert not self.sent_to_draining, f"drain: new work went to {self.sent_to_draining}"
        for client in self.clients:
            assert client.outcome != "internal", f"progress: the router failed {client.name}"
            assert client.outcome == "ok" or not client.calm, f"progress: {client.outcome} in calm"
        assert not self.plane.jobs, "leases: requests remain"
        for life in self.lives:
            engine = life.seen_as
            assert (engine.leases, engine.active_tokens) == (0, 0), f"leases: on {engine.name}"
            assert not life.link.attempts, f"leases: attempts remain on {engine.name}"
            if life.alive and not life.link.ending:
                assert not life.held, f"held KV: remains on {engine.name}"
                assert not life.running, f"leases: {engine.name} still works"
                assert not life.reserved, f"leases: {engine.name} still keeps a slot"
