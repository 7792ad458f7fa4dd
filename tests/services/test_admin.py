import asyncio

import grpc
import pytest

from tests.harness.scripted import Asked, Scripted, chat, greet, hang
from tests.harness.waiting import until
from tokenplane.v1 import admin_pb2 as pb


class Reloading(Scripted):
    weights = "first"
    cleared = 0

    async def clear_cache(self):
        self.cleared += 1

    async def clear_weights(self):
        self.weights = None

    async def update_weights(self, source):
        assert not self.running
        if source == "corrupt":
            raise OSError("bad file")
        self.weights = source


async def test_a_drain_waits_for_running_work_and_new_work_waits_for_the_resume(start):
    fleet, engine = await start(), Scripted(hang)
    await fleet.add(engine, name="e")
    running = Asked(fleet.server.inference)
    await until(lambda: engine.running)
    drain = fleet.admin.DrainEngine(pb.DrainEngineRequest(name="e", wait=True, reason="disk"))
    await until(lambda: fleet.plane.registry.engines["e"].halted)
    engine.script, waiting = greet, Asked(fleet.server.inference)
    assert not drain.done()
    assert not fleet.plane.status().ready
    running.call.cancel()
    reply = await drain
    assert (reply.scope, reply.engine.condition.drain_reason) == (pb.SCOPE_FLEET, "disk")
    assert len(engine.attempts) == 1
    await fleet.admin.ResumeEngine(pb.ResumeEngineRequest(name="e"))
    assert (await waiting).said == "hello"


async def test_a_paused_model_holds_requests_past_the_waiting_time(start):
    fleet, engine = await start(max_waiting_time=0.05), Reloading()
    await fleet.add(engine)
    await fleet.admin.PauseModel(pb.PauseModelRequest())
    asked = Asked(fleet.server.inference)
    await until(lambda: fleet.plane.clock.now() - asked.call.arrived_at > 0.3)
    await fleet.admin.ResumeModel(pb.ResumeModelRequest(weights_version="step-2"))
    assert ((await asked).origin.weights_version, engine.cleared) == ("step-2", 1)


async def test_weights_go_out_and_come_back(start):
    fleet, engine = await start(), Reloading()
    await fleet.add(engine, name="able")
    await fleet.add(Scripted(model="other"), name="unable")
    states = lambda: [each.state for each in fleet.plane.registry.engines.values()]  # noqa: E731

    cleared = await fleet.admin.ClearWeights(pb.ClearWeightsRequest())
    assert [each.error.message for each in cleared.outcomes] == [
        "",
        "this engine cannot unload its weights",
    ]
    assert (engine.weights, states()) == (None, ["weights out", "ready"])
    failed = await fleet.admin.UpdateWeights(pb.UpdateWeightsRequest(model="m", source="corrupt"))
    assert "bad file" in failed.outcomes[0].error.message
    checked = await fleet.admin.CheckEngines(pb.CheckEnginesRequest())
    assert [each.HasField("error") for each in checked.outcomes] == [True, False]

    asked = Asked(fleet.server.inference, chat(model="m"))
    await fleet.admin.UpdateWeights(
        pb.UpdateWeightsRequest(name="able", source="second", weights_version="v2")
    )
    assert ((await asked).origin.weights_version, engine.weights) == ("v2", "second")


async def test_a_reset_drops_the_waiting_and_lists_who_could_not_clear(start):
    fleet, able = await start(), Reloading(hang, capacity=1)
    await fleet.add(able, name="able")
    await fleet.add(Scripted(model="other"), name="unable")
    running, waiting = (Asked(fleet.server.inference, chat(model="m")) for _ in range(2))
    reply = await fleet.admin.ResetScheduler(pb.ResetSchedulerRequest())
    assert (reply.dropped, [each.engine for each in reply.not_cleared]) == (1, ["unable"])
    assert "reset the scheduler" in waiting.failure.message
    assert (able.cleared, running.ending) == (1, None)

    await fleet.admin.CancelRequest(pb.CancelRequestRequest(request_id="test"))
    assert "operator cancelled" in running.failure.message


async def test_a_command_fails_when_its_engine_dies(start):
    fleet, engine = await start(), Scripted(hang)
    host = await fleet.add(engine)
    check = asyncio.ensure_future(fleet.admin.CheckEngines(pb.CheckEnginesRequest()))
    await until(lambda: engine.running)
    host.task.cancel()
    assert "was lost" in (await check).outcomes[0].error.message


async def test_settings_change_together_or_not_at_all(start):
    fleet = await start(config={"port": 8000})

    async def update(**settings):
        return await fleet.admin.UpdateConfig(pb.UpdateConfigRequest(settings=settings))

    for bad, hint in (
        ({"policy": "fastest"}, "policy"),
        ({"max_retries": "0"}, "max_retries"),
        ({"idle_timeout": "inf"}, "finite"),
        ({"polcy": "random"}, "did you mean 'policy'"),
        ({"port": "1"}, "cannot be changed"),
    ):
        with pytest.raises(grpc.aio.AioRpcError, match=hint):
            await update(max_concurrency="1", **bad)
    assert fleet.plane.settings.max_concurrency == 20_000
    shown = (await update(max_concurrency="1", policy="random")).settings
    assert [shown[key] for key in ("max_concurrency", "policy", "port")] == [
        "1",
        '"random"',
        "8000",
    ]
    assert fleet.plane.settings.max_concurrency == 1


async def test_new_weights_end_a_stuck_check_and_wait_for_its_clean_up(start):
    async def stuck(attempt):
        try:
            await hang(attempt)
        finally:
            await asyncio.sleep(0.05)

    fleet, engine = await start(), Reloading(stuck)
    await fleet.add(engine)
    check = asyncio.ensure_future(fleet.admin.CheckEngines(pb.CheckEnginesRequest()))
    await until(lambda: engine.running)
    await fleet.admin.UpdateWeights(pb.UpdateWeightsRequest(source="second"))
    assert (engine.weights, (await check).outcomes[0].error.message) == (
        "second",
        "the health check timed out or was aborted",
    )
