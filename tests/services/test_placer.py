"""A facade sends a request to a replica that can serve its model."""

from tests.harness.scripted import Asked, Scripted, chat, counted, counting, hang
from tests.harness.waiting import until


async def test_a_replica_that_has_not_met_the_model_is_passed_over(start):
    new, old = await start(), await start()
    new.plane._settle(), old.plane._settle()
    await new.add(Scripted(model="other")), await old.add(Scripted(model="other"))
    remote = await new.remote(old)
    await old.add(Scripted(), name="late")
    asked = [Asked(remote, chat(model="m")) for _ in range(20)]
    assert {(await each).outcome for each in asked} == {"ok"}
    assert [model.name for model in await remote.models()] == ["m", "other"]
    assert (await Asked(remote, chat(model="unknown"))).outcome == "unknown_model"


async def test_a_replica_without_engines_neither_gets_requests_nor_delays_a_404(start):
    empty, full = await start(), await start()
    full.plane._settle()
    await full.add(Scripted())
    remote = await empty.remote(full)
    assert (await remote.status()).ready
    for model, outcome in ((None, "ok"), ("m", "ok"), ("unknown", "unknown_model")):
        assert (await Asked(remote, chat(model=model))).outcome == outcome
    assert empty.plane.totals.requests == 0


async def test_an_answer_leaves_a_replica_that_has_lost_its_engines(start):
    first, second = await start(), await start()
    host = await first.add(Scripted(counting(stop_at=5)))
    asked = Asked(await first.remote(second), chat(model="m"))
    await asked.says(counted(5))
    host.task.cancel()
    await until(first.plane.waiting)
    await second.add(Scripted(counting()))
    assert ((await asked).outcome, asked.said) == ("ok", counted())


async def test_a_replica_that_sheds_an_overload_does_not_draw_all_requests(start):
    shedding, busy = await start(max_waiting_time=0), await start()
    for fleet in (shedding, busy):
        await fleet.add(Scripted(hang), capacity=1)
    remote = await shedding.remote(busy)
    asked = [Asked(remote) for _ in range(12)]
    await until(lambda: sum(each.failure is not None for each in asked) == 5)
    asked += [Asked(remote) for _ in range(4)]
    await until(lambda: len(busy.plane.jobs) == 8)
    for each in asked:
        each.call.cancel()
