"""One run: poison, a storm of faults, calm, a slow and a hung engine, and checks. It is seeded."""

from random import Random

from control_plane.jobs.observer import Observer
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from data_plane.contract.failure import Failure
from data_plane.facade.replicas.placer import Placer
from tests.faults.client import Client
from tests.faults.engine import FaultyEngine
from tests.faults.replica import Replica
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
FAULTS = (
    *("kill", "kill", "freeze", "hang", "poison", "stall", "fail", "fail", "late", "drain"),
    *("leave", "leave", "slow", "partition", "cut the facade off", "kill a replica"),
    *("pause", "pause"),
)
SETTINGS = ControlSettings(
    first_token_timeout=3,
    stall_timeout=1,
    idle_timeout=2,
    pause_timeout=3,
    heartbeat_timeout=2,
    breaker_failures=3,
)


class World(Observer):
    def __init__(self, seed):
        self.seed = seed
        self.rng = rng = Random(seed)
        self.clock = VirtualClock()
        policy = rng.choice(("cache_aware", "least_tokens", "round_robin"))
        self.routing = RoutingSettings(policy=policy, max_waiting_time=6)
        self.stormy = self.has_background = False
        replicas = rng.choice((1, 1, 2, 3))
        self.facade = Placer(self.clock) if replicas > 1 or rng.random() < 0.5 else None
        self.replicas = [Replica(self, SETTINGS, self.routing) for _ in range(replicas)]
        self.together = rng.random() < 0.4
        #: Each life of an engine has one of these.
        self.reaches = rng.choice(((0, 1, 2, 3, 4), (0, 1, 2, 3), (2, 3), (3,), (4,), (0,)))
        self.roles = {f"e{number}": role for number, role in enumerate(rng.choice(FLEETS))}
        self.sessions, self.clients, self.history = [], [], []
        self.crashed, self.sent_to_hung = [], []
        self.engines = {}
        #: The links whose drain the control plane has heard confirmed.
        self.draining = set()
        self.sent_to_draining = []
        self.commanded, self.handles = set(), set()
        self.resumed = self.handed_off = self.preempted = 0
        self.refuses_resumes = True
        for name in self.roles:
            self.revive(name)

    def run(self):
        self.send_poison()
        self.stormy, self.has_background = True, self.seed % 4 == 3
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
        if self.has_background:
            self.crowd()
        self.has_background = False
        self.pause_one()
        if len(self.roles) == 3:
            self.hang_one()
        self.clock.advance(6 if self.together else 1)
        self.check()
        return self

    def request(self, is_poison=False):
        self.clients.append(client := Client(self, len(self.clients), is_poison))
        return client

    def revive(self, name):
        if name in self.engines:
            self.engines[name].die()
        version = "v2" if self.stormy and self.rng.random() < 0.1 else "v1"
        self.engines[name] = FaultyEngine(self, name, self.roles[name], version, self.together)

    def send_poison(self):
        for _ in range(4):
            self.request().calm = False  # Its engine may die where no other can go on.
        self.clock.advance(0.2)
        for _ in range(3):
            self.request(is_poison=True).calm = False
            self.settle()
        outcomes = [client.outcome == "poison" for client in self.clients]
        assert outcomes == [False] * 4 + [True] * 3, f"poison: the verdicts were {outcomes}"
        # Legs that run together both get the request before either can crash.
        assert len(self.crashed) <= (4 if self.together else 2), (
            f"poison: it crashed {self.crashed}"
        )
        self.clock.advance(1)

    def poisoned(self, engine):
        self.crashed.append(engine.name)
        self.kill(engine, self.rng.uniform(0.6, 1))

    def crowd(self):
        """Both classes compete for the slots. Without faults, preemption must cost no request."""
        self.refuses_resumes = False
        for _ in range(16):
            self.clock.call_later(self.rng.uniform(0, 2), self.request)
        self.clock.advance(2)
        self.settle()
        self.refuses_resumes = True

    def pause_one(self):
        """A slow step, which ends before any time limit, must cost no request."""
        for _ in range(4):
            self.request()
        self.clock.advance(self.rng.uniform(0, 0.4))
        self.engines[self.rng.choice(list(self.roles))].pause(self.rng.uniform(0.2, 1.6))
        self.clock.advance(1.7)
        self.settle()

    def hang_one(self):
        """Each replica may lose one impatient client to it."""
        for name in self.roles:
            self.revive(name)
        self.clock.advance(1)
        hung = self.engines["e0"]
        hung.hung, self.sent_to_hung = True, []
        for _ in range(9):
            client = self.request()
            self.clock.advance(1.5)
            client.calm = False
            client.leave()
            self.clock.advance(0.1)
        sent = self.sent_to_hung
        assert len(sent) == len(set(sent)), "hung: a replica sent it a second request"

    # Faults

    def fault(self):
        rng = self.rng
        engine = self.engines[rng.choice(list(self.roles))]
        session = engine.sessions.get(number := rng.randrange(len(self.replicas)))
        id = (
            rng.choice(list(session.running))
            if session and session.running and session.alive
            else None
        )
        client = rng.choice(self.clients[-8:]) if self.clients else None
        replica = self.replicas[number]
        match rng.choice(FAULTS):
            case "kill":
                self.kill(engine, rng.uniform(0, 1))
            case "hang":
                engine.hung = True
            case "pause":
                engine.pause(rng.uniform(0, 1.5))
            case "poison":
                self.request(is_poison=True)
            case "partition" if session:
                session.partition()
                self.clock.call_later(rng.uniform(0, 3), lambda: engine.connect(number))
            case "cut the facade off":
                replica.disconnect()
                self.clock.call_later(rng.uniform(0, 1), replica.connect)
            case "kill a replica" if self.facade and replica.alive:
                replica.die()
                self.clock.call_later(rng.uniform(0, 1), lambda: self.restart(number))
            case "freeze":
                engine.frozen = True
            case "stall" if id:
                session.running[id].stalled = True
            case "fail" if id:
                reason = rng.choice((error.REASON_ENGINE_FAILED, error.REASON_INVALID_REQUEST))
                session.end(id, Failure(reason, "planted").end())
            case "late" if session and session.ended:
                old = rng.choice(session.ended)
                events = [Event(id=old, position=1, end=End())]
                session.send(step=Step(ids=[old], texts=["late"], token_ids=[0], events=events))
            case "drain" if session:
                self.drain(session)
            case "leave" if client:
                client.leave()
            case "slow" if client:
                client.call.pause()
                if rng.random() < 0.8:
                    self.clock.call_later(rng.uniform(0, 1), client.call.unpause)

    def kill(self, engine, downtime):
        engine.die()
        self.clock.call_later(downtime, lambda: self.revive(engine.name))

    def restart(self, number):
        self.replicas[number] = Replica(self, SETTINGS, self.routing)
        for engine in self.engines.values():
            self.clock.call_later(
                self.rng.uniform(0, 0.4), lambda each=engine: each.connect(number)
            )

    def drain(self, session):
        link, engine = session.link, session.engine

        def drained(failure):
            self.draining.add(link)
            self.clock.call_later(self.rng.uniform(0, 1), resume)

        def resume():
            self.draining.discard(link)
            link.command(Command(resume={}), lambda _: self.commanded.discard(engine))

        if engine not in self.commanded:
            self.commanded.add(engine)
            link.command(Command(drain={}), drained)

    def calm_down(self):
        """The replicas must notice by themselves which engines froze.

        Of several, one may stay cut off from every engine. The facade must do without it.
        """
        self.stormy = False
        self.clock.advance(SETTINGS.heartbeat_timeout + 1)
        for name, engine in self.engines.items():
            links = [session.link for session in engine.sessions.values()]
            assert not engine.frozen or all(each.ending for each in links), (
                f"progress: frozen {name} is attached"
            )
            is_attached = len(engine.open_sessions) == len(self.replicas)
            if engine.hung or engine.drained or engine.version != "v1" or not is_attached:
                self.revive(name)
        if len(self.replicas) > 1 and self.rng.random() < 0.5:
            for engine in self.engines.values():
                engine.sessions[0].partition()
            self.clock.advance(SETTINGS.heartbeat_timeout + 1)

    def settle(self):
        """Background work has more time, since its prefills are paced."""
        for turn in range(300):
            waiting = [client for client in self.clients if not client.outcome]
            if not waiting:
                return
            if turn >= 60 and not all(client.request.priority < 0 for client in waiting):
                break
            self.clock.advance(0.5)
        stuck = [client.name for client in self.clients if not client.outcome]
        raise AssertionError(f"progress: {stuck} never ended")

    # Checks

    def attempt_started(self, attempt):
        if attempt.engine.link in self.draining:
            self.sent_to_draining.append(attempt.engine.name)
        if self.engines[attempt.engine.name].hung:
            self.sent_to_hung.append(attempt.engine)

    def attempt_ended(self, attempt, failure):
        self.preempted += failure is not None and failure.reason == error.REASON_PREEMPTED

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
        for replica in self.replicas:
            assert not replica.plane.jobs, "leases: requests remain"
            assert not replica.plane.routing.spare.leases, "leases: background work remains"
            assert not replica.budget.used, "leases: memory is still charged"
        for life in self.sessions:
            engine = life.seen_as
            assert not (engine.leases or engine.active_tokens or engine.health.suspects), (
                f"leases: on {engine.name}"
            )
            assert not life.link.attempts, f"leases: attempts remain on {engine.name}"
            if life.alive and not life.link.ending:
                assert not life.held, f"held KV: remains on {engine.name}"
                assert not life.running, f"leases: {engine.name} still works"
                assert not life.reserved, f"leases: {engine.name} still keeps a slot"
