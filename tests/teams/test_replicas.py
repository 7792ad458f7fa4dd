"""One view of all replicas, and replacing them one by one."""

import asyncio
import itertools

import grpc
import pytest

from control_plane.store.settings import SharingSettings
from data_plane.access.keys import bearer
from data_plane.simulated.text import answer_text
from tests.app.rig import Router
from tests.facade.engines import Obedient
from tests.harness.processes import free_port
from tests.harness.scripted import Asked, Scripted, hang
from tests.harness.waiting import until
from tests.teams.rig import Traffic
from tokenplane.v1 import admin_pb2 as pb
from tokenplane.v1 import history_pb2 as history
from tokenplane.v1.usage_pb2 import GetUsageRequest

ADMIN = {"metadata": bearer("admin")}


async def view(fleet, replicas):
    async def whole():
        reply = await fleet.admin.GetFleet(pb.GetFleetRequest(), **ADMIN)
        return len(reply.replicas) + len(reply.missed) == replicas and reply

    return await until(whole)


@pytest.fixture
async def trio(start):
    """Three replicas that know of each other only through their engine."""
    fleets, engine = [await start(admin_secret="admin") for _ in range(3)], Obedient()
    await fleets[0].add(engine, name="e", control_plane=tuple(each.address for each in fleets))
    for each in fleets:
        await view(each, 3)
    return *fleets, engine


async def test_any_replica_shows_them_all(trio):
    *fleets, engine = trio
    for each in fleets:
        await Asked(each.server.inference)
    engine.script = hang
    held = [Asked(each.server.inference) for each in fleets]
    await until(lambda: engine.running == 3)
    fleet, admin = await view(fleets[1], 3), fleets[1].admin
    (shown,), (model,), (team,) = fleet.engines, fleet.models, fleet.teams
    assert shown.leases + shown.elsewhere.attempts == model.running == team.running == 3
    assert (fleet.totals.requests, model.recent.first_token.count, model.engines) == (3, 3, 1)
    assert (await admin.GetUsage(GetUsageRequest(), **ADMIN)).usage[0].requests == 3
    events = (await admin.ListEvents(history.ListEventsRequest(), **ADMIN)).events
    starts = {f"replica {each.address} started" for each in fleets}
    assert [x.description for x in events if x.engine] == ["e joined with org/model"]
    assert starts <= {x.description for x in events}

    listed = await admin.ListRequests(pb.ListRequestsRequest(), **ADMIN)
    assert {each.replica for each in listed.requests} == {each.address for each in fleets}
    own = (*bearer("admin"), ("x-scope", "replica"))
    assert len((await admin.ListRequests(pb.ListRequestsRequest(), metadata=own)).requests) == 1
    reply = await admin.CancelRequest(pb.CancelRequestRequest(request_id="test"), **ADMIN)
    assert reply.cancelled == 3
    assert {(await asked).outcome for asked in held} == {"cancelled"}


async def test_a_setting_reaches_every_replica_and_a_command_each_engine_once(trio):
    *fleets, engine = trio
    own = Obedient()
    await fleets[2].add(own, name="own")
    admin = fleets[0].admin
    await admin.UpdateConfig(pb.UpdateConfigRequest(settings={"max_retries": "7"}), **ADMIN)
    with pytest.raises(grpc.aio.AioRpcError, match="bad value"):
        await admin.UpdateConfig(pb.UpdateConfigRequest(settings={"max_retries": "0"}), **ADMIN)
    assert [each.plane.settings.max_retries for each in fleets] == [7, 7, 7]
    await admin.ResetScheduler(pb.ResetSchedulerRequest(), **ADMIN)
    assert engine.commands == own.commands == ["clear_cache"]
    drained = await admin.DrainEngine(pb.DrainEngineRequest(name="own"), **ADMIN)
    assert drained.engine.state == "drained" and not drained.missed


async def test_a_replica_that_is_gone_is_named_unless_it_said_goodbye(trio):
    one, two, three, _ = trio
    await two.server.stop()
    await three.server._server.stop(0)
    reply = await one.admin.UpdateConfig(pb.UpdateConfigRequest(settings={"resume": "0"}), **ADMIN)
    assert [(x.replica, x.error) for x in reply.missed] == [(three.address, "it cannot be reached")]


async def test_a_replica_with_another_secret_is_told_nothing(start):
    ours, theirs = await start(admin_secret="admin"), await start(admin_secret="other")
    await ours.add(Scripted(), control_plane=(ours.address, theirs.address))
    (missed,) = (await view(ours, 2)).missed
    assert missed.error == "it has another admin secret"


async def test_replicas_that_share_nothing_are_found_by_peer(start):
    one = await start(admin_secret="admin")
    two = await start(admin_secret="admin", sharing=SharingSettings(peer=(one.address,)))
    await one.add(Scripted(), name="far")
    assert [engine.profile.name for engine in (await view(two, 2)).engines] == ["far"]


async def test_every_facade_and_control_plane_is_replaced_in_turn(processes, tmp_path):
    planes, fronts = [Router(processes) for _ in range(2)], [free_port(), free_port()]
    replica_flags = [word for each in planes for word in ("--control-plane", each.address)]
    ready_file, facades, turns = tmp_path / "ready", {}, itertools.count()

    async def start_facade(port):
        facades[port] = processes.tokenplane("facade", *replica_flags, "--port", port)
        for each in planes:
            await facades[port].says(f"connected to the control plane at {each.address}")
        await facades[port].says("listening")

    async def answer():
        reply = await planes[0].chat("hi", port=fronts[next(turns) % len(fronts)], max_tokens=40)
        assert reply.text == answer_text("hi", 40)

    def start_plane(plane):
        """The replica's streams get no time to end, so the facades must move them."""
        return plane.start("serve", "--timeout-graceful-shutdown", 0)

    flags = "--simulated", "--step-time", 0.005, "--ready-file", ready_file
    processes.tokenplane("engine", *replica_flags, *flags)
    await asyncio.gather(*map(start_plane, planes), *map(start_facade, fronts))
    await until(ready_file.exists)
    async with Traffic(answer, clients=8) as traffic:
        for plane in planes:
            await plane.has_ready(1)
        for plane in planes:
            plane.process.terminate()
            await plane.process.exited()
            await start_plane(plane)
            await plane.has_ready(1)
            for facade in facades.values():
                await until(lambda f=facade, p=plane: f.output.count(f"plane at {p.address}\n") > 1)
        for port in list(fronts):
            fronts.remove(port)  # As a balancer would.
            await traffic.more(1)
            facades[port].terminate()
            await facades[port].exited()
            await start_facade(port)
            fronts.append(port)
        await traffic.more()
    for plane in planes:
        plane.process.kill()
    await until(lambda: not ready_file.exists())
