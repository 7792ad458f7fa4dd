"""Events are true, and have their true times, across restarts and stalls of replicas."""

import contextlib

import pytest

from control_plane.observe.events import merged
from control_plane.observe.history import History
from control_plane.observe.wording import describe_event
from control_plane.services.replicas import liveness
from tests.harness.fleet import Fleet
from tests.harness.processes import free_port
from tests.harness.scripted import Scripted
from tests.harness.waiting import until
from tests.routing.rig import Rig
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.admin_pb2 import DrainEngineRequest, GetFleetRequest
from tokenplane.v1.engine_pb2 import AttachRequest


class Replica(Rig):
    def __init__(self, name="r"):
        super().__init__()
        self.name, self.plane.usage.wall = name, self.clock.now
        self.history = History(self.plane)

    def attach(self, has_attached, **condition):
        profile = {"name": "e", "models": [{"name": "m"}]}
        hello = {"protocol_version": 1, "profile": profile, "has_attached": has_attached}
        frame = AttachRequest(hello=hello, heartbeat={"condition": condition})
        self.links["e"] = self.plane.attach(frame)

    def stall(self, seconds):
        """Let time pass without running a timer."""
        self.clock._now += seconds
        self.clock._timers = [(at + seconds, *rest) for at, *rest in self.clock._timers]


def timed(*replicas):
    events = []
    for replica in replicas:
        for event in replica.history.log.events:
            events.append(pb.FleetEvent(replicas=[replica.name]))
            events[-1].MergeFrom(event)
    return [(event.time.seconds, event.description) for event in merged(events)]


@pytest.mark.parametrize("kind", pb.EventKind.values()[1:])
def test_every_kind_of_event_has_a_description(kind):
    describe_event(event := pb.FleetEvent(kind=kind, cause="why"))
    assert event.description.endswith("why")


@pytest.mark.parametrize(
    ("has_attached", "uptime", "events"),
    [
        (True, 1, []),
        (True, 60, []),
        (None, 1, []),
        (None, 60, [(60, "e joined with m: it is drained")]),
        (False, 1, [(1, "e joined with m: it is drained")]),
    ],
)
def test_only_a_new_engine_joins_and_its_state_is_no_change(has_attached, uptime, events):
    replica = Replica()
    replica.clock.advance(uptime)
    replica.attach(has_attached, drained=True)
    replica.clock.advance(5)
    assert timed(replica) == events


def test_an_old_poison_entry_or_config_problem_is_no_news_to_a_restarted_replica():
    replica = Replica()
    replica.clock.advance(1000)
    replica.attach(True)
    entry = {"hash": "h", "model": "m", "engines": ["a", "b"], "age": {"seconds": 600}}
    replica.beat("e", poison=[entry], process={"config": {"error": "old"}})
    replica.beat("e", process={"config": {"error": "new"}})
    assert timed(replica) == [
        (400, "a request to m was marked as poison: the request h has crashed a, b"),
        (1000, "new settings were not applied: engine e: new"),
    ]


@pytest.mark.parametrize(
    ("has_attached", "event"),
    [(True, "e reconnected: it had kept running"), (False, "e joined with m: it is back")],
)
def test_a_lost_engine_returns_with_or_without_a_restart(has_attached, event):
    replica = Replica()
    replica.attach(True)
    replica.remove("e")
    replica.attach(has_attached)
    assert timed(replica) == [(0, "e was lost with 0 requests running: gone"), (0, event)]
    assert not replica.history.engines.lost


@pytest.mark.parametrize("sees_the_end_first", [True, False])
def test_a_link_that_ends_during_a_stall_is_no_loss(sees_the_end_first):
    replica = Replica()
    replica.attach(True)
    replica.clock.advance(10)
    replica.stall(15)
    if sees_the_end_first:
        replica.remove("e")
        replica.clock.advance(1)
    replica.attach(True)
    replica.clock.advance(60)
    assert timed(replica) == [(10, "the router was stalled for about 15 s")]
    assert not replica.history.engines.lost


def test_what_happened_during_a_stall_is_listed_once_with_the_other_replicas_time():
    stalled, running = Replica("a"), Replica("b")
    for replica in (stalled, running):
        replica.attach(True)
        replica.clock.advance(10)
    stalled.stall(15)
    running.clock.advance(2)
    for replica in (stalled, running):
        replica.beat("e", condition={"drained": True})
        replica.remove("e")
        replica.clock.advance(60)
    assert timed(stalled, running)[1:] == [
        (12, "e was drained"),
        (12, "e was lost with 0 requests running: gone"),
    ]
    assert timed(stalled)[-1] == (
        25,
        "e was lost with 0 requests running: gone (or up to 15 s earlier)",
    )


async def sentences(fleet):
    events = (await fleet.admin.ListEvents(pb.ListEventsRequest())).events
    # An overloaded machine does stall the test's process.
    return [x.description for x in events if x.kind != pb.EVENT_KIND_REPLICA_STALLED]


async def test_a_restart_is_the_only_event_of_a_restart():
    async with Fleet() as engines:
        async with Fleet(port := free_port()) as before:
            await engines.add(Scripted(), name="e", control_plane=(before.address,))
            await before.admin.DrainEngine(DrainEngineRequest(name="e"))
            started = f"replica {before.address} started"
            assert await sentences(before) == [started, "e joined with m", "e was drained"]
        async with Fleet(port) as after:
            await until(lambda: after.plane.registry.engines)
            assert await sentences(after) == [started]
            note = (await after.admin.GetFleet(GetFleetRequest())).partial
            assert note.summary == f"Figures are partial, because {started}"


@pytest.mark.parametrize("ending", ["shut down", "stopped answering"])
async def test_the_end_of_another_replica_is_an_event_and_makes_figures_partial(
    ending, monkeypatch
):
    monkeypatch.setattr(liveness, "_PING_SECONDS", 0.05)
    async with Fleet() as survivor, contextlib.AsyncExitStack() as stack:
        other = await stack.enter_async_context(Fleet())
        await survivor.add(Scripted(), control_plane=(survivor.address, other.address))
        pings = []
        monkeypatch.setattr(survivor.server.history.replicas, "peer_answered", pings.append)
        await until(lambda: pings)
        note = (await survivor.admin.GetFleet(GetFleetRequest())).partial
        assert note.summary.endswith(f"{survivor.address} started")
        if ending == "shut down":
            await stack.aclose()
        else:
            await other.server._server.stop(0)
        event = f"replica {other.address} {ending}"
        await until(lambda: survivor.server.history.replicas.last_departure)
        assert (await sentences(survivor)).count(event) == 1
        note = (await survivor.admin.GetFleet(GetFleetRequest())).partial
        assert note.summary.startswith(f"Figures are partial, because replica {other.address}")
