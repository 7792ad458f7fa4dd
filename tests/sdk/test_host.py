import asyncio
import json

import pytest

import tokenplane.sdk
from data_plane.contract.failure import StartupError
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from tests.harness.fleet import Fleet
from tests.harness.scripted import Asked, Scripted, chat, counted, counting, hang
from tests.harness.waiting import until
from tokenplane.v1 import admin_pb2 as pb


@pytest.fixture
async def fleet():
    async with Fleet() as fleet:
        yield fleet


def test_the_exported_names_stay():
    assert tokenplane.sdk.__all__ == [
        *("Abilities", "Attempt", "Choice", "Engine", "Failure", "Load", "Model", "Output"),
        *("Profile", "Report", "StartupError", "run", "serve"),
    ]


async def test_serve_takes_settings_from_arguments_and_variables(fleet, monkeypatch):
    monkeypatch.setenv("TOKENPLANE_CAPACITY", "3")
    stop = asyncio.Event()
    serving = asyncio.create_task(
        tokenplane.sdk.serve(Scripted(), stop, control_plane=fleet.address, name="my engine")
    )
    assert (await Asked(fleet.server.inference)).origin.engine == "my engine"
    assert fleet.plane.registry.engines["my engine"].capacity == 3
    stop.set()
    await serving
    with pytest.raises(TypeError, match="unknown setting 'nmae'"):
        await tokenplane.sdk.serve(Scripted(), nmae="x")


async def test_an_engine_that_only_sends_text_finishes_with_stop(fleet):
    await fleet.add(Scripted())
    (whole,) = (await Asked(fleet.server.inference, chat(stream=False))).outputs
    assert (whole.choices[0].finish_reason, whole.usage.total_tokens) == ("stop", 2)


async def test_default_names_differ_and_a_taken_name_is_an_error(fleet):
    for _ in range(2):
        await fleet.add(Scripted())
    assert len(fleet.plane.registry.engines) == 2
    first = await fleet.add(Scripted(), name="same")
    await fleet.add(Scripted(), name="same")
    with pytest.raises(StartupError, match="its own --name"):
        await first.task


async def test_a_stopping_engine_finishes_its_attempts(fleet):
    go_on = asyncio.Event()
    engine = Scripted(counting(stop_at=5, then=lambda _: go_on.wait()))
    host = await fleet.add(engine, name="e", timeout_graceful_shutdown=100)
    asked = Asked(fleet.server.inference)
    await asked.says(counted(5))
    host.stop()
    await until(lambda: fleet.plane.registry.engines["e"].state == "stopping")
    go_on.set()
    await host.task
    assert ((await asked).outcome, asked.said, len(engine.attempts)) == ("ok", counted(), 1)


async def test_trouble_bars_new_work_but_spares_running_work(fleet):
    engine = Scripted(counting(stop_at=5))
    await fleet.add(engine, name="e")
    running = Asked(fleet.server.inference)
    await running.says(counted(5))
    engine.report.health("the GPU is too hot")
    await until(lambda: fleet.plane.registry.engines["e"].state == "unhealthy")
    engine.script, waiting = counting(), Asked(fleet.server.inference)
    assert (len(fleet.plane.waiting()), engine.running) == (1, 1)
    engine.report.health("")
    assert (await waiting).said == counted()


@pytest.mark.parametrize(
    ("external", "restarted_with", "expected"),
    [(True, "v1", "v2"), (True, "v9", "v9"), (False, "v1", "v1")],
)
async def test_a_drain_outlasts_a_restart_and_a_version_only_with_its_weights(
    fleet, external, restarted_with, expected
):
    engine = Scripted()
    engine.external_weights = external
    host = await fleet.add(engine, name="a/../b", weights_version="v1")
    await fleet.admin.ResumeModel(pb.ResumeModelRequest(weights_version="v2"))
    await fleet.admin.DrainEngine(pb.DrainEngineRequest(name="a/../b"))
    host.stop()
    await host.task
    await fleet.add(engine, name="a/../b", weights_version=restarted_with)
    (seen,) = fleet.plane.registry.engines.values()
    assert (seen.state, seen.weights_version) == ("drained", expected)


async def test_an_engine_in_the_same_process_needs_no_socket(fleet):
    engine = Scripted(hang)
    host = EngineHost(engine, LinkSettings(name="inside"), open_stream=fleet.server.open_stream)
    hosting = asyncio.create_task(host.run())
    asked = Asked(fleet.server.inference, chat("x" * (1 << 20)))
    await until(lambda: engine.running)
    asked.call.cancel()
    host.stop()
    await hosting
    assert not fleet.plane.registry.engines


@pytest.mark.parametrize("delta", [("x", None), ("x", 2**31), ("x", 1.5), (b"x", 1)])
async def test_a_bad_delta_fails_only_its_attempt(fleet, delta):
    engine = Scripted(lambda attempt: attempt.send(*delta))
    await fleet.add(engine)
    assert (await Asked(fleet.server.inference)).outcome == "engine_failed"
    engine.script = counting()
    assert (await Asked(fleet.server.inference)).said == counted()


async def test_an_empty_variable_counts_as_unset(fleet, monkeypatch):
    monkeypatch.setenv("TOKENPLANE_CAPACITY", "")
    stop = asyncio.Event()
    engine = Scripted(capacity=7)
    serving = asyncio.create_task(tokenplane.sdk.serve(engine, stop, control_plane=fleet.address))
    [seen] = await until(lambda: list(fleet.plane.registry.engines.values()))
    assert seen.capacity == 7
    stop.set()
    await serving


async def test_tool_calls_that_come_in_pieces_are_whole_in_a_unary_answer(fleet):
    pieces = [
        {"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": ""}},
        {"index": 0, "function": {"arguments": '{"x"'}},
        {"index": 1, "id": "b", "type": "function", "function": {"name": "g", "arguments": "{"}},
        {"index": 0, "id": "a", "function": {"name": None, "arguments": ": 1}"}},
        {"index": 1, "function": {"arguments": "}"}},
    ]

    async def script(attempt):
        for piece in pieces:
            news = {
                "tool_calls_json": json.dumps([piece]),
                "message_extra_json": '{"refusal": "no"}',
            }
            attempt.output(tokenplane.sdk.Output(choices=[news]))
        attempt.finish("tool_calls")

    await fleet.add(Scripted(script))
    [whole] = (await Asked(fleet.server.inference, chat(stream=False))).outputs
    assert json.loads(whole.choices[0].tool_calls_json) == [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}},
        {"id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}},
    ]
    assert json.loads(whole.choices[0].message_extra_json) == {"refusal": "no" * 5}
