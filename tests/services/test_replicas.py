"""Several control planes, and a facade's interface that moves between them."""

import asyncio
import signal
from contextlib import asynccontextmanager

import pytest

from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.facade.replicas import client
from data_plane.facade.replicas import request as remote_request
from data_plane.facade.replicas import stream as replica_stream
from data_plane.facade.replicas.client import RemoteInference
from data_plane.facade.replicas.responses import RemoteResponses
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.wire import replicas
from data_plane.wire.channels import open_channel
from tests.harness.processes import free_port
from tests.harness.scripted import Asked, Scripted, chat, counted, counting, greet, hang
from tests.harness.waiting import until
from tokenplane.v1.admin_pb2 import DrainEngineRequest


async def shared(start, engine, **settings):
    one, two = await start(**settings), await start(**settings)
    await one.add(engine, name="e", control_plane=(one.address, two.address))
    await until(lambda: one.plane.registry.engines and two.plane.registry.engines)
    return one, two


async def test_the_engine_alone_enforces_its_capacity_and_busy_is_no_failure(start):
    peak = 0

    async def script(attempt):
        nonlocal peak
        peak = max(peak, engine.running)
        await counting()(attempt)

    engine = Scripted(script, capacity=2)
    fleets = await shared(start, engine, max_retries=1)
    for asked in [Asked(fleet.server.inference) for fleet in fleets * 20]:
        assert (await asked).said == counted()
    assert (peak, len(engine.attempts)) == (2, 40)


async def test_a_replica_hears_of_the_others_load_prefixes_and_drains(start):
    one, two = await shared(start, Scripted(hang))
    seen = two.plane.registry.engines["e"]
    asked = Asked(one.server.inference, chat("a long prompt " * 500))
    await until(lambda: seen.attempts_elsewhere == 1 and two.plane.routing.cached_blocks(seen))
    assert seen.elsewhere.active_tokens == one.plane.registry.engines["e"].active_tokens
    asked.call.cancel()
    await one.admin.DrainEngine(DrainEngineRequest(name="e", wait=True))
    await until(lambda: seen.state == "drained" and not seen.attempts_elsewhere)


async def test_a_replica_hears_on_which_rank_the_other_has_work_and_prefixes(start):
    one, two = await shared(start, Scripted(hang, ranks=2))
    request = chat("a long prompt " * 500)
    request.rank = 1
    asked = Asked(one.server.inference, request)
    idle, busy = two.plane.routing.targets_of(two.plane.registry.engines["e"])
    await until(lambda: busy.running() == 1 and len(busy.cache))
    assert (idle.running(), idle.active_tokens(), len(idle.cache)) == (0, 0, 0)
    asked.call.cancel()


async def test_a_restarted_replica_gets_its_fleet_and_the_prefixes_back(start):
    old = await start()
    await old.add(Scripted(), name="e")
    await Asked(old.server.inference, chat("a long prompt " * 500))
    await old.server.stop()
    new = await start(port=old.port)
    engine = await until(lambda: new.plane.registry.engines.get("e"))
    await until(lambda: new.plane.routing.cached_blocks(engine))


async def test_a_dns_name_is_resolved_again(start, monkeypatch):
    one, two = await start(), await start()
    found = [one.address]
    monkeypatch.setattr(replicas, "_RESOLVE_SECONDS", 0.02)

    async def resolve(name):
        assert name == "replicas.test:1"
        return list(found)

    monkeypatch.setattr(replicas, "resolve", resolve)
    await one.add(Scripted(), control_plane=("replicas.test:1",))
    found.append(two.address)
    await until(lambda: two.plane.registry.engines)
    assert one.plane.registry.engines


@pytest.mark.parametrize("stream", [True, False])
async def test_a_stopping_replica_hands_its_requests_to_another(start, stream):
    engine = Scripted(counting(stop_at=5))
    fleets = await shared(start, engine)
    inference = await fleets[0].remote(fleets[1])
    asked = Asked(inference, chat(stream=stream))
    await until(lambda: any(job.deltas == 5 for fleet in fleets for job in fleet.plane.jobs))
    engine.script = counting()
    await next(fleet for fleet in fleets if fleet.plane.jobs).server.stop()
    assert ((await asked).outcome, asked.said) == ("ok", counted())


async def test_a_stopping_replica_lets_running_requests_end(start):
    go_on = asyncio.Event()
    fleet = await start(timeout_graceful_shutdown=100)
    await fleet.add(Scripted(counting(stop_at=5, then=lambda _: go_on.wait())))
    asked = Asked(fleet.server.inference)
    await asked.says(counted(5))
    stopping = asyncio.create_task(fleet.server.stop())
    await until(lambda: fleet.plane.stopping)
    assert (await Asked(fleet.server.inference)).outcome == "shutting_down"
    go_on.set()
    assert (await asked).said == counted()
    await stopping


@pytest.mark.parametrize(
    ("blow", "flags", "said"),
    [
        (signal.SIGKILL, [], counted()),
        (signal.SIGSTOP, [], counted()),
        (signal.SIGKILL, ["--no-resume"], counted(5)),
    ],
)
async def test_a_stream_survives_the_death_of_its_control_plane(
    processes, monkeypatch, blow, flags, said
):
    monkeypatch.setattr(replica_stream, "REPLICA_TIMEOUT_SECONDS", 4)
    ports = [free_port(), free_port()]
    addresses = tuple(f"127.0.0.1:{port}" for port in ports)
    planes = [
        processes.tokenplane("serve", "--port", free_port(), "--grpc-port", port, *flags)
        for port in ports
    ]
    engine = Scripted(counting(stop_at=5))
    host = EngineHost(engine, LinkSettings(control_plane=addresses))
    hosting = asyncio.create_task(host.run())
    try:
        await until(lambda: sum(link.welcomed for link in host.links) == 2)
        async with RemoteInference(addresses, Access()) as inference:
            asked = Asked(inference)
            await asked.says(counted(5))
            engine.script = counting()
            serving = next(link for link in host.links if link.running)
            planes[addresses.index(serving._address)].send_signal(blow)
            assert (await asked).said == said
            assert asked.outcome == ("cannot_resume" if flags else "ok")
            engine.script = greet
            assert (await Asked(inference)).said == "hello"
    finally:
        hosting.cancel()
        await asyncio.gather(hosting, return_exceptions=True)


async def test_with_no_replica_a_request_fails_with_the_cause(monkeypatch):
    monkeypatch.setattr(client, "REPLICA_TIMEOUT_SECONDS", 0.2)
    async with RemoteInference([f"127.0.0.1:{free_port()}"], Access()) as inference:
        assert "no control plane is reachable" in (await Asked(inference)).failure.message


@asynccontextmanager
async def moving_between(start, **settings):
    """A stream of the model "m" that is five tokens in, and the replica that it must move to."""
    old, port = await start(), free_port()
    await old.add(Scripted(counting(stop_at=5)))
    async with RemoteInference([old.address, f"127.0.0.1:{port}"], Access()) as inference:
        asked = Asked(inference)
        await asked.says(counted(5))
        yield asked, old, await start(port=port, **settings)


async def test_a_moved_answer_waits_for_its_own_model(start):
    async with moving_between(start, default_model="other") as (asked, old, new):
        other = Scripted(model="other")
        await new.add(other)
        await old.server.stop()
        await until(lambda: new.plane.scheduler.model_wait.waiters)
        await new.add(Scripted(counting()))
        assert ((await asked).said, other.attempts) == (counted(), [])


async def test_a_moved_answer_waits_for_a_slot_under_the_limit(start):
    async with moving_between(start, max_concurrency=1) as (asked, old, new):
        await new.add(Scripted(counting(stop_at=0)))
        filling = Asked(new.server.inference)
        await old.server.stop()
        await until(lambda: new.plane.totals.failures)
        filling.call.cancel()
        assert (await asked).said == counted()


async def test_an_answer_that_makes_progress_may_move_any_number_of_times(start, monkeypatch):
    async def one_more(attempt):
        said = len(attempt.resume.choices[0].token_ids) if attempt.resume else 0
        await counting(total=4, stop_at=said + 1)(attempt)

    monkeypatch.setattr(remote_request, "_MAX_FAILOVERS", 1)
    fleet = await start()
    await fleet.add(Scripted(one_more))
    asked = Asked(await fleet.remote())
    for said in (1, 2, 3):
        await asked.says(counted(said))
        await fleet.server.stop()
        fleet = await start(port=fleet.port)
    assert ((await asked).outcome, asked.said) == ("ok", counted(4))


async def test_a_replica_knows_the_others_backlog_and_kv_memory_also_if_it_starts_later(start):
    go_on = asyncio.Event()

    async def script(attempt):
        await go_on.wait()
        await greet(attempt)

    one, port = await start(), free_port()
    engine = Scripted(script, kv_memory_tokens=100_000)
    await one.add(engine, name="e", control_plane=(one.address, f"127.0.0.1:{port}"))
    earlier = Asked(one.server.inference, chat("a" * 40_000))
    await until(lambda: engine.running)
    two = await start(port=port)
    await until(lambda: two.plane.registry.engines)
    [account] = two.plane.routing.targets_of(two.plane.registry.engines["e"])
    await until(lambda: account.backlog.tokens // 1000 == 10)
    later = Asked(one.server.inference, chat("b" * 80_000))
    await until(lambda: account.backlog.tokens // 1000 == account.memory.live_tokens // 1000 == 30)
    assert account.prefill_tokens_elsewhere == 0  # It would count twice.
    go_on.set()
    assert (await earlier).said == (await later).said == "hello"
    await until(lambda: not (account.backlog.tokens or account.memory._running.tokens))


async def test_a_call_on_a_channel_that_has_just_closed_fails_and_aborts_nothing(start):
    fleet = await start()
    async with open_channel(fleet.address, fleet.access) as channel:
        responses = RemoteResponses(lambda: [channel], fleet.access)
    with pytest.raises(Failure, match="has just ended"):
        await responses.get("", "resp_1")
